"""The forecast on a model's page, for the settings as they stand in its form."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.console import Console
from ...backend.errors import ConsoleError
from ...backend.planning.forecast import Outlook
from ...backend.settings.schema import ModelSettings
from ..inputs import console_of, read_form
from ..rendering import Context, render

POINTS = 48
# The chart goes on so far past the longest prompt that fits, to show the limit being crossed.
BEYOND = 1.25
LEAST_CHARTED_TOKENS = 1024


def forecast_of(console: Console, model_id: str, form: dict[str, str]) -> Context:
    saved = console.settings.of(model_id)
    try:
        typed = {name: text for name, text in form.items() if name in saved.at_load()}
        settings = saved.changed({name: ModelSettings.parse(name, typed[name]) for name in typed})
        outlook = console.outlook(model_id, settings)
    except ConsoleError as error:
        return {"outlook": None, "problem": error.message, "is_by_rank": False}
    return {
        "outlook": outlook,
        "curves": _curves(outlook),
        "is_saved": settings == saved,
        "is_by_rank": bool(settings.machines),
    }


def _curves(outlook: Outlook) -> dict[str, list[int]]:
    forecast = outlook.forecast
    most = max(LEAST_CHARTED_TOKENS, int(BEYOND * outlook.longest))
    most = min(most, forecast.context_length or most)
    tokens = sorted({max(1, most * point // POINTS) for point in range(POINTS + 1)})
    return {
        "tokens": tokens,
        "usual": [round(forecast.usual_peak(count)) for count in tokens],
        "with_cache": [
            round(forecast.usual_peak(count)) + outlook.most_cache_bytes for count in tokens
        ],
        "least": [round(forecast.least_peak(count)) for count in tokens],
        "limit": [outlook.room] * len(tokens),
    }


async def follow_form(request: Request) -> Response:
    console, form = console_of(request), await read_form(request)
    model_id = request.query_params.get("model", "")
    forecast = await asyncio.to_thread(forecast_of, console, model_id, form)
    return render(request, "parts/forecast.html", {"forecast": forecast})


routes = [Route("/settings/forecast", follow_form, methods=["POST"])]
