"""`mlx-console launch`."""

import hashlib
import json
import os
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlsplit

import typer

from ...backend.client import agents
from ...backend.client.agents import AGENTS, KEY_VARIABLE, SETTINGS_FILE, Setup, Target, Window
from ...backend.client.remote import Failed, Remote
from ...backend.common import units
from ...backend.errors import BadRequest
from ...backend.home import Home, write_private
from ...backend.store.keys import Keys
from ...backend.wire.messages import Message
from . import completion
from .common import DEFAULT_HOME, HomeOption, printable, result, say

# An agent's instructions and tools alone can take 20,000 tokens.
SMALL_WINDOW = 32_000
NO_PROXY_VARIABLES = ("NO_PROXY", "no_proxy")


def launch(
    client: Annotated[Literal["claude", "codex", "opencode", "qwen"], typer.Argument()],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="Passed on to the client.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="An id, an alias or ID:profile. Without it, the model that is loaded.",
            autocompletion=completion.served_names,
        ),
    ] = None,
    show: Annotated[bool, typer.Option("--print", help="Show it, and start nothing.")] = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Start a coding agent against the console."""
    agent, place, program = AGENTS[client], Home(home), shutil.which(client)
    missing = Message(
        "{title} is not installed: there is no `{program}` on the PATH. Install it with: "
        "npm install -g {package}",
        title=agent.title,
        program=client,
        package=agent.package,
    )
    remote = Remote.on(place)
    name = model or _obvious_model(remote)
    target = Target(remote.contact.url, name, Window(**remote.get("/api/window", model=name)))
    setup = agents.beside_system_settings(agent.set_up(target))
    setup = replace(setup, arguments=[*setup.arguments, *(arguments or [])])
    if not (program or show):
        raise Failed(missing)
    _describe(agent.title, target)
    if not remote.get(f"/v1/models/{quote(name)}")["capabilities"]["tool_calls"]["supported"]:
        _warn_of_no_tools(remote, place, is_starting=not show)
    if show or not program:
        result(False, None, agents.as_script(client, setup, remote.contact.needs_key))
        if not program:
            say(missing)
        return
    key = Keys(place).for_launch() if remote.contact.needs_key else "none"
    _start(program, setup, key, place, target)


def _obvious_model(remote: Remote) -> str:
    """The only one that is loaded, or else the one of them that was used last."""
    models = [m for m in remote.get("/api/models")["models"] if m["kind"] in ("text", "vision")]
    loaded = [model for model in models if model["state"] in ("ready", "loading")]
    candidates: list[str] = [model["id"] for model in loaded or models]
    if not candidates:
        raise BadRequest(Message("There is no model to run. To choose one: mlx-console suggest"))
    if len(candidates) == 1:
        return candidates[0]
    for conversation in remote.get("/api/conversations")["conversations"]:
        if conversation["model"] in candidates:
            return str(conversation["model"])
    raise BadRequest(Message("Choose a model with --model. Models: {known}.", known=candidates))


def _describe(title: str, target: Target) -> None:
    window = target.window
    line = (
        f"{title} on {printable(target.model)}, with a window of {window.context_tokens:,} tokens"
    )
    say(f"{line}: no more fits the memory limit." if window.is_limited_by_memory else f"{line}.")
    if window.is_assumed:
        say("That is assumed, since its server does not say. Set the model's context_length.")
    if window.context_tokens < SMALL_WINDOW:
        say("That may be too little for an agent's own instructions and tools.")


def _warn_of_no_tools(remote: Remote, home: Home, is_starting: bool) -> None:
    say(
        "This model cannot call tools, so the agent could only talk: it could not read or edit files."
    )
    served = remote.get("/v1/models")["data"]
    able = [one["id"] for one in served if one["capabilities"]["tool_calls"]["supported"]]
    if able:
        say(f"A model here that can: add --model {shlex.quote(printable(able[0]))}")
    else:
        from .hub import suggestions_for  # it imports much of the console

        fitting = suggestions_for("agent", home)
        if fitting:
            model_id, size = fitting[0].id, units.size(fitting[0].size_bytes)
            say(f"A model that can, and fits ({size}): mlx-console download {model_id}")
        else:
            say("No suggested model that can fits the memory limit. Look with: mlx-console search")
    # The agent's own screen would hide these lines at once.
    if is_starting and sys.stdin.isatty() and sys.stderr.isatty():
        typer.confirm("Start it anyway?", abort=True, err=True)


def _start(program: str, setup: Setup, key: str, home: Home, target: Target) -> None:
    """The agent takes this process's place, and so has the terminal and its signals to itself."""
    variables, arguments = setup.variables | {setup.key_variable: key}, setup.arguments
    if setup.settings:
        settings = setup.settings
        if "env" in settings:  # the key too must overrule the person's own
            settings = settings | {"env": variables}
        paths = {SETTINGS_FILE: str(_settings_file(home, settings))}
        variables = {name: paths.get(value, value) for name, value in variables.items()}
        arguments = [paths.get(argument, argument) for argument in arguments]
    # An agent runs commands, and must not find the key that gives administration.
    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    host = urlsplit(target.url).hostname
    for name in NO_PROXY_VARIABLES:
        others = os.environ.get(name) or os.environ.get(name.swapcase())
        environment[name] = others if others == "*" else ",".join(filter(None, [others, host]))
    try:
        os.execve(program, [program, *arguments], environment | variables)
    except OSError as error:
        raise Failed(
            Message("{program} cannot start: {cause}.", program=program, cause=error.strerror)
        ) from error


def _settings_file(home: Home, settings: dict[str, Any]) -> Path:
    """Named by its content, since agents on different models can run side by side."""
    data = json.dumps(settings).encode()
    path = home.launch / f"{hashlib.sha256(data).hexdigest()[:16]}.json"
    home.launch.mkdir(exist_ok=True)
    write_private(path, data)
    return path
