"""`mlx-console status`, `load`, `unload`, `reload` and `download`."""

import time
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread
from typing import Annotated, Any

import typer

from ...backend.client.remote import Failed, Remote
from ...backend.common import units
from ...backend.home import Home
from ...backend.wire.messages import Message
from . import completion
from .common import (
    DEFAULT_HOME,
    HomeOption,
    JsonOption,
    printable,
    progress_bar,
    result,
    table,
    unwinding_on_sigterm,
)

POLL_SECONDS = 0.25
ModelId = Annotated[str, typer.Argument(metavar="ID", autocompletion=completion.model_ids)]


def status(home: HomeOption = DEFAULT_HOME, as_json: JsonOption = False) -> None:
    """Show whether the console runs, and its models."""
    try:
        remote = Remote.on(Home(home))
    except Failed as reason:
        result(as_json, {"running": False, "url": None, "models": []}, reason.message)
        return
    url, models = remote.contact.url, remote.get("/api/models")["models"]
    listing = "It has no models. To choose one, run: mlx-console suggest"
    if models:
        heads = ["MODEL", "STATE", "MEMORY", "KIND", "SIZE", "CONTEXT", "PROBLEM"]
        if not any(model["error"] for model in models):
            heads.pop()
        rows = [row[: len(heads)] for model in models for row in (_row(model), *_rank_rows(model))]
        listing = table(heads, rows, numbers=("MEMORY", "SIZE", "CONTEXT"))
    document = {"running": True, "url": url, "models": models}
    result(as_json, document, f"The console is at {url}\n\n{listing}")


def _row(model: dict[str, Any]) -> list[str]:
    return [
        model["id"],
        model["state"],
        "unknown" if model.get("memory_problem") else units.size(model["memory_bytes"]),
        model["kind"] or units.UNKNOWN,
        units.size(model["size_bytes"] or None),
        units.count(model["context_length"]),
        model["error"] or "",
    ]


def _rank_rows(model: dict[str, Any]) -> list[list[str]]:
    return [
        [f"- on {rank['machine']}", "", units.size(rank["memory_bytes"]), "", "", "", ""]
        for rank in model.get("ranks", [])  # the console that runs may be an older one
    ]


def operate(remote: Remote, action: str, model_id: str, force: bool = False) -> dict[str, Any]:
    """Waits for its end, and shows the progress of a quantized copy if one is made."""
    answer: Future[dict[str, Any]] = Future()

    def ask() -> None:
        try:
            order = {"model": model_id, "force": force}
            answer.set_result(remote.ask("POST", f"/api/models/{action}", order, wait="true"))
        except Exception as error:
            answer.set_exception(error)

    Thread(target=ask, daemon=True).start()  # or Ctrl-C would wait for the answer
    if not wait([answer], POLL_SECONDS).done:
        title = f"{action.capitalize()}ing {printable(model_id)}"
        with progress_bar(title, transient=True) as progress:
            while not wait([answer], POLL_SECONDS).done:
                jobs = remote.get("/api/jobs")["jobs"]
                job: dict[str, Any] = next((one for one in jobs if one["subject"] == model_id), {})
                progress(Message.quote(job.get("step", "")), job.get("fraction"))
    return answer.result()


def _command(action: str, model_id: str, home: Path, as_json: bool, force: bool = False) -> None:
    model = operate(Remote.on(Home(home)), action, model_id, force)
    memory = f", in {units.size(model['memory_bytes'])}" if model["memory_bytes"] else ""
    result(as_json, model, f"{printable(model_id)} is {model['state']}{memory}.")


def load(model_id: ModelId, home: HomeOption = DEFAULT_HOME, as_json: JsonOption = False) -> None:
    """Load a model."""
    _command("load", model_id, home, as_json)


def unload(
    model_id: ModelId,
    force: Annotated[bool, typer.Option("--force", help="Fail its requests in flight.")] = False,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonOption = False,
) -> None:
    """Unload a model, once its requests have ended."""
    _command("unload", model_id, home, as_json, force)


def reload(model_id: ModelId, home: HomeOption = DEFAULT_HOME, as_json: JsonOption = False) -> None:
    """Start a model again with its saved settings."""
    _command("reload", model_id, home, as_json)


def download(
    name: Annotated[str, typer.Argument(metavar="HF_ID", help="Such as org/name, or its page.")],
    force: Annotated[
        bool, typer.Option("--force", help="Even if it cannot be served here.")
    ] = False,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonOption = False,
) -> None:
    """Download a model from Hugging Face."""
    with unwinding_on_sigterm():
        remote = Remote.on(Home(home))
        job = remote.ask("POST", "/api/models/download", {"model": name, "force": force})
        model_id = job["subject"]
        try:
            _follow(remote, job)
        except KeyboardInterrupt:
            remote.ask("DELETE", f"/api/jobs/{job['id']}", None)
            raise
        models = remote.get("/api/models")["models"]
        model = next((one for one in models if one["id"] == model_id), None)
        if model is None or model["kind"] is None:
            cause = model["error"] if model else Message("Its download was cancelled.")
            raise Failed(
                Message("{model} cannot be loaded. {problem}", model=model_id, problem=cause)
            )
    result(as_json, model, f"{model_id} is downloaded: {units.size(model['size_bytes'])}.")


def _follow(remote: Remote, job: dict[str, Any]) -> None:
    """A job that has ended well is no longer listed."""
    with progress_bar(f"Downloading {job['subject']}", transient=True) as progress:
        while True:
            listed = [one for one in remote.get("/api/jobs")["jobs"] if one["id"] == job["id"]]
            if not listed:
                return
            if listed[0]["error"]:
                raise Failed(Message.quote(listed[0]["error"]))
            progress(Message.quote(listed[0]["step"]), listed[0]["fraction"])
            time.sleep(POLL_SECONDS)
