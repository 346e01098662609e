"""Models: their state, their loading, and what they can be given."""

import asyncio
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import StrictBool
from starlette.requests import Request

from ...backend.catalog import downloads
from ...backend.catalog.attached_model import AttachedModel
from ...backend.catalog.checkpoint import Kind, Model
from ...backend.client.agents import Window
from ...backend.console import Console
from ...backend.errors import BadRequest
from ...backend.gateway.rendering import Rendered
from ...backend.hub.preview import preview
from ...backend.protocols import PROTOCOLS, limits
from ...backend.protocols.anthropic_schema import MessagesRequest
from ...backend.protocols.chat import ChatRequest
from ...backend.protocols.responses_schema import ResponsesRequest
from ...backend.supervisor.memory_parts import Part
from ...backend.supervisor.missing_models import STILL_LOADED
from ...backend.supervisor.slot import State
from ...backend.supervisor.status import ModelStatus
from ...backend.supervisor.supervisor import outcome
from ...backend.wire.messages import Message
from ..inputs import ONLY_UNLOAD_IS_FORCED, Input, read_body, up_to
from .operation import Api, Done
from .upkeep import JobView

MOST_FORECAST_TOKENS = 100_000_000
RenderedRoute = Literal["chat/completions", "messages", "responses"]
api = Api()


@dataclass
class MlxMemory:
    """MLX's own count of the worker's bytes."""

    active: int | None
    cached: int | None
    peak: int | None
    hot_cache: int | None
    image_cache: int | None


@dataclass
class RankView:
    machine: str
    pid: int | None
    """On that machine."""
    memory_bytes: int | None


@dataclass
class ModelView:
    id: str
    state: State = "unloaded"
    pid: int | None = None
    memory_bytes: int | None = None
    memory_parts: dict[Part, int] | None = None
    error: str | None = None
    run_id: int | None = None
    mlx: MlxMemory | None = None
    path: str | None = None
    kind: Kind | None = None
    size_bytes: int | None = None
    quantization: str | None = None
    context_length: int | None = None
    source: str | None = None
    ranks: list[RankView] = field(default_factory=list)
    """While it runs on several machines. `memory_bytes` is then what it holds on this one."""
    memory_problem: str | None = None
    """Why the memory of an attached server is unknown."""


@dataclass
class Models:
    models: list[ModelView]


@dataclass
class Forecast:
    peak_bytes: int
    largest_context: int
    measured: bool


@dataclass
class HubModel:
    id: str
    size_bytes: int | None
    kind: Kind | None
    context_tokens: int | None
    """The longest prompt that would fit under the memory limit."""
    calls_tools: bool | None
    sees_images: bool | None
    gated: bool
    problem: str | None
    """Why it cannot be served here."""


class HubQuery(Input):
    hints: ClassVar = {"id": Message("Name a model: add ?id=ORG/NAME.")}

    id: str


class OfModel(Input):
    hints: ClassVar = {"model": Message('The body must be {{"model": ID}}.')}

    model: str


class ModelQuery(Input):
    hints: ClassVar = {"model": Message("Name a model: add ?model=ID.")}

    model: str


class LoadOrder(OfModel):
    hints: ClassVar = OfModel.hints | {"force": ONLY_UNLOAD_IS_FORCED}

    force: Literal[False] = False
    """Only an unload can be forced."""


class UnloadOrder(OfModel):
    force: StrictBool = False
    """It then fails the requests in flight, and does not wait for them."""


class DownloadOrder(OfModel):
    force: StrictBool = False
    """Download it even if it cannot be served here."""


class Patience(Input):
    wait: bool = False
    """Answer when it is done, with 200 or the cause of its failure."""


class ForecastQuery(ModelQuery):
    tokens: Annotated[int | None, *up_to(MOST_FORECAST_TOKENS)] = None
    cached_tokens: Annotated[int, *up_to(MOST_FORECAST_TOKENS)] = 0
    """The prompt's length. Without it, the largest context that fits."""


class RenderQuery(Input):
    hints: ClassVar = {
        "route": Message("route must be one of {routes}.", routes=get_args(RenderedRoute))
    }

    route: RenderedRoute


def _view(status: ModelStatus, model: Model | None) -> ModelView:
    """`model` is None for one that still runs, though its folder has gone."""
    view = ModelView(
        id=status.id,
        state=status.state,
        pid=status.pid,
        memory_bytes=status.memory_bytes,
        memory_parts=status.memory_parts,
        memory_problem=status.memory_problem,
        error=status.error,
        ranks=[RankView(rank.machine.name, rank.pid, rank.memory_bytes) for rank in status.ranks],
    )
    if status.run:
        mlx = status.reported
        view.run_id = status.run.id
        view.mlx = MlxMemory(mlx.active, mlx.cached, mlx.peak, mlx.hot_cache, mlx.image_cache)
    if model:
        view.error = status.error or model.problem
        view.kind = model.kind
        if isinstance(model, AttachedModel):
            view.size_bytes = model.offer.size_bytes
        else:
            view.path = str(model.path).encode(errors="replace").decode()
            view.size_bytes = model.size_bytes
        view.quantization = model.quantization
        view.context_length = model.context_length
        view.source = model.source
    elif status.run:
        view.error = status.error or STILL_LOADED
    return view


@api("GET", "models")
async def list_models(console: Console) -> Models:
    """Every model on disk, on an attached server or loaded, with its state."""
    await asyncio.to_thread(console.catalog.scan_with_servers)
    found = console.catalog.models
    ids = dict.fromkeys([*found, *(status.id for status in console.loaded_models())])
    return Models([_view(console.status_of(name), found.get(name)) for name in ids])


async def _operate(
    console: Console, action: str, order: LoadOrder | UnloadOrder, wait: bool
) -> ModelView:
    operation = await console.operate(action, order.model, force=order.force)
    if wait:
        await outcome(operation)
    else:
        await asyncio.sleep(0)  # let it begin, so that the state below is the new one
    return _view(console.status_of(order.model), console.catalog.models.get(order.model))


@api("POST", "models/load", status=202)
async def load_model(console: Console, body: LoadOrder, query: Patience) -> ModelView:
    """Load a model."""
    return await _operate(console, "load", body, query.wait)


@api("POST", "models/unload", status=202)
async def unload_model(console: Console, body: UnloadOrder, query: Patience) -> ModelView:
    """Unload a model, once its requests in flight have ended."""
    return await _operate(console, "unload", body, query.wait)


@api("POST", "models/reload", status=202)
async def reload_model(console: Console, body: LoadOrder, query: Patience) -> ModelView:
    """Start a model again with its saved settings."""
    return await _operate(console, "reload", body, query.wait)


@api("POST", "models/forget")
async def forget_model(console: Console, body: OfModel) -> Done:
    """Drop the settings, cache and copies of a model that is no longer on disk."""
    await console.forget_model(body.model)
    return Done()


@api("POST", "models/download", status=202)
async def download_model(console: Console, body: DownloadOrder) -> JobView:
    """Download a model from Hugging Face, or join the download that is under way."""
    model_id = downloads.hub_id(body.model)
    return JobView.of(
        console.jobs.running("download", model_id) or console.start_download(model_id, body.force)
    )


@api("GET", "hub/model")
async def hub_model(console: Console, query: HubQuery) -> HubModel:
    """A model on Hugging Face, from its config and chat template. No weights are downloaded."""
    found = await preview(query.id, console.settings)
    return HubModel(
        id=found.id,
        size_bytes=found.size_bytes,
        kind=found.kind,
        context_tokens=found.context_tokens,
        calls_tools=found.calls_tools,
        sees_images=found.sees_images,
        gated=found.is_gated,
        problem=found.problem,
    )


@api("GET", "forecast")
def forecast(console: Console, query: ForecastQuery) -> Forecast:
    """The peak memory for one prompt, under the saved settings. For a group, it is each rank's."""
    outlook = console.outlook(query.model)
    tokens = outlook.longest if query.tokens is None else query.tokens
    tokens = max(1, tokens)
    if query.cached_tokens >= tokens:
        raise BadRequest(Message("cached_tokens must be fewer than tokens."), "cached_tokens")
    peak = outlook.peak(tokens, query.cached_tokens)
    return Forecast(peak, outlook.longest, outlook.forecast.measured)


@api("GET", "window")
async def window(console: Console, query: ModelQuery) -> Window:
    """What to tell an agent of a model, an alias or a profile."""
    named = await console.gateway.names.resolve(query.model)
    return await asyncio.to_thread(console.window_of, named)


@api("POST", "render", raw_body=ChatRequest | MessagesRequest | ResponsesRequest)
async def render_prompt(console: Console, request: Request, query: RenderQuery) -> Rendered:
    """The text that a request would give its model.

    It loads the model, generates nothing and is not logged.
    """
    data = await read_body(request, limits.MAX_BODY_BYTES)
    return await console.gateway.render(PROTOCOLS[query.route], data)
