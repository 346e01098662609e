"""`mlx-console suggest` and `search`. They need no running console."""

import textwrap
from dataclasses import asdict
from typing import Annotated

import typer

from ...backend.client.remote import Failed
from ...backend.common import units
from ...backend.errors import HubFailure
from ...backend.home import Home
from ...backend.hub import search as hub_search
from ...backend.hub import suggestions
from ...backend.hub.search import Found
from ...backend.hub.suggestions import Purpose, Suggestion
from ...backend.planning import memory
from ...backend.settings.saved import SavedSettings
from ...backend.settings.schema import ConsoleSettings
from ...backend.store.database import Database
from .common import DEFAULT_HOME, HomeOption, JsonOption, result, run, table

LINE_WIDTH = 100


def _settings_of(home: Home) -> ConsoleSettings:
    """Looking for a model makes no home."""
    if not home.database.exists():
        return ConsoleSettings()
    return SavedSettings(Database(home.database)).console


def suggestions_for(purpose: Purpose, home: Home) -> tuple[Suggestion, ...]:
    return suggestions.suggest(purpose, memory.limit(_settings_of(home)))


def suggest(
    purpose: Annotated[Purpose, typer.Option("--for", help="What it is for.")] = "agent",
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonOption = False,
) -> None:
    """Name a few models that fit this machine."""
    limit = memory.limit(_settings_of(Home(home)))
    fitting = suggestions.suggest(purpose, limit)
    paragraphs = [
        f"These fit the memory limit of {units.size(limit)}. The list is from "
        f"{suggestions.checked_on()}, and we have not measured their quality.",
        *map(_describe, fitting),
        "With a console running, get one with: mlx-console download ID\n"
        "Or start a console on one with: mlx-console serve --model ID",
    ]
    text = "\n\n".join(paragraphs) if fitting else suggestions.NONE_FITS
    result(as_json, {"models": [asdict(one) for one in fitting]}, text)


def _describe(one: Suggestion) -> str:
    figures = f"{units.size(one.size_bytes)}, with a context of {one.context_tokens:,} tokens."
    about = textwrap.fill(f"{figures} {one.why}", LINE_WIDTH)
    return f"{one.id}\n{textwrap.indent(about, '  ')}"


def search(
    words: Annotated[list[str], typer.Argument(help="Words of the model's name.")],
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonOption = False,
) -> None:
    """Search Hugging Face for models, with MLX conversions first."""
    try:
        found = run(hub_search.search(" ".join(words), _settings_of(Home(home))))
    except HubFailure as error:
        raise Failed(error.message) from error
    text = "Hugging Face has no model with those words in its name."
    if found:
        heads = ["MODEL", "SIZE", "DOWNLOADS", "FITS"]
        rows = [
            [one.id, units.size(one.size_bytes), units.count(one.downloads), _fit_of(one)]
            for one in found
        ]
        text = table(heads, rows, numbers=("SIZE", "DOWNLOADS"))
    keys = ("id", "size_bytes", "fits", "downloads")
    result(as_json, {"models": [{key: getattr(one, key) for key in keys} for one in found]}, text)


def _fit_of(found: Found) -> str:
    if not found.has_weights:
        return "no: it has no safetensors weights"
    return {True: "yes", False: "no", None: "unknown"}[found.fits]
