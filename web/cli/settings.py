"""`mlx-console settings`."""

import sys
from typing import Annotated, Any

import typer

from ...backend.client.remote import Remote
from ...backend.errors import BadRequest
from ...backend.home import Home
from ...backend.settings.options import Settings
from ...backend.settings.profiles import loss_of_profiles
from ...backend.settings.schema import ConsoleSettings, ModelSettings
from ...backend.settings.wording import value_in_words
from ...backend.wire.messages import Message
from . import completion
from .common import DEFAULT_HOME, INTERRUPTED, HomeOption, JsonOption, result, say, table
from .models import operate


def settings(
    changes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=VALUE]...", autocompletion=completion.setting_names),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Without it, the console's own.", autocompletion=completion.model_ids),
    ] = None,
    reload: Annotated[bool, typer.Option("--reload", help="Then reload the model.")] = False,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonOption = False,
) -> None:
    """Show or change settings."""
    schema = ModelSettings if model else ConsoleSettings
    if reload and not model:
        raise BadRequest(Message("--reload needs --model."))
    values = dict(_parsed(schema, change) for change in changes or [])
    remote = Remote.on(Home(home))
    if "profiles" in values and sys.stdin.isatty():
        _ask_before_deleting(remote.get("/api/settings", model=model)["saved"], values)
    if values:
        remote.ask("PATCH", "/api/settings", values, model=model)
    if reload and model:
        operate(remote, "reload", model)
    view = remote.get("/api/settings", model=model)
    text = _table(view, list(values or view["saved"]))
    if view["pending"]:
        text += f"\n\nWaiting for a reload: {', '.join(view['pending'])}. Add --reload."
    result(as_json, view, text)


def _ask_before_deleting(saved: dict[str, Any], changes: dict[str, Any]) -> None:
    loss = loss_of_profiles(saved["profiles"], changes)
    if loss and not typer.confirm(f"{loss} Save all the same?", err=True):
        say("Nothing is saved.")
        raise typer.Exit(INTERRUPTED)


def _parsed(schema: type[Settings], change: str) -> tuple[str, Any]:
    name, has_value, text = change.partition("=")
    name = name.strip().lower().replace("-", "_")
    if not has_value:
        raise BadRequest(Message("'{text}' is not NAME=VALUE.", text=change[:200]))
    if name not in schema.options and name in ModelSettings.options:
        raise BadRequest(Message("{name} is a setting of a model: add --model ID.", name=name))
    if name not in schema.options and name in ConsoleSettings.options:
        raise BadRequest(
            Message("{name} is a setting of the console: leave out --model.", name=name)
        )
    return name, schema.parse(name, text)


def _table(view: dict[str, Any], names: list[str]) -> str:
    saved, running, rows = view["saved"], view["running"] or view["saved"], []
    for name in names:
        remark = view["notes"].get(name, "")
        if running[name] != saved[name]:
            remark = f"Running: {value_in_words(name, running[name])}. {remark}"
        rows.append([name, value_in_words(name, saved[name]), remark])
    return table(["SETTING", "SAVED", ""], rows)
