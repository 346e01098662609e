"""What a program can depend on, read from the installed mlx-console, whichever version that is."""

import asyncio
import inspect
import pkgutil

import typer
from starlette.routing import Route

from mlx_console.backend import errors
from mlx_console.backend.console import Console
from mlx_console.backend.home import Home
from mlx_console.backend.settings.schema import ConsoleSettings, ModelSettings
from mlx_console.backend.workspace import Workspace
from mlx_console.web.access import Access
from mlx_console.web.app import create_app
from mlx_console.web.cli.main import app

PYTHON_NAMES = (
    "web.app:create_app",
    "web.access:Access",
    "web.cli.main:app",
    "backend.console:Console",
    "backend.workspace:Workspace",
    "backend.home:Home",
    "backend.supervisor.slot:Slot",
    "backend.settings.schema:ModelSettings",
    "backend.watch.reply_watch:inspect_text",
)
# The members of those classes that docs/public.md names.
MEMBERS = {
    "backend.console:Console": ("running",),
    "backend.errors:ConsoleError": ("message", "status", "code", "field"),
}
# The keys inside these depend on the machine or the engine, or come from a client or a model.
OPEN_OBJECTS = (
    "packages", "cpu_path", "notes", "timings", "ram_bytes", "body", "messages", "tools", "input",
)  # fmt: skip


def commands():
    """Each command's flags."""

    def walk(command, words):
        flags = [name for option in command.params for name in option.opts if name.startswith("-")]
        yield " ".join(words), sorted(flags)
        for name, inner in getattr(command, "commands", {}).items():
            yield from walk(inner, [*words, name])

    return dict(walk(typer.main.get_command(app), ["mlx-console"]))


def settings():
    return sorted(ModelSettings.model_fields | ConsoleSettings.model_fields)


def routes_and_python_names(home):
    """Both need a console, which needs an event loop."""

    async def read():
        workspace = Workspace(Home(home), [])
        console, access = Console(workspace), Access(None, "127.0.0.1", 0)
        application = create_app(console, access)
        async with console.running():
            return _routes(application), _python_names([console, errors.ConsoleError("any")])

    return asyncio.run(read())


def _routes(application):
    return sorted(
        f"{method} {route.path_format}"
        for route in application.routes
        if isinstance(route, Route)
        for method in route.methods - {"HEAD"}
    )


def _python_names(objects):
    """Each name and member, with its parameters if it can be called."""
    error_names = [f"backend.errors:{name}" for name in vars(errors) if _is_error(name)]
    names = {}
    for name in (*PYTHON_NAMES, *error_names):
        target = pkgutil.resolve_name(f"mlx_console.{name}")
        names[name] = _parameters(target)
        for member in MEMBERS.get(name, ()):
            (instance,) = [one for one in objects if type(one) is target]
            if hasattr(instance, member):
                names[f"{name}.{member}"] = _parameters(getattr(target, member, None))
    return names


def _is_error(name):
    value = getattr(errors, name)
    return inspect.isclass(value) and issubclass(value, errors.ConsoleError)


def _parameters(target):
    """In order. One that may be left out ends in `?`."""
    if not (inspect.isfunction(target) or inspect.ismethod(target) or inspect.isclass(target)):
        return None
    if target is ModelSettings:  # its parameters are the settings, in any order
        return None
    return [
        name if parameter.default is parameter.empty else f"{name}?"
        for name, parameter in inspect.signature(target).parameters.items()
    ]


def json_keys(document, prefix=""):
    """The path of every key, such as `models.id`. The items of a list share their keys."""
    if isinstance(document, list):
        return {path for item in document for path in json_keys(item, prefix)}
    if not isinstance(document, dict):
        return set()
    paths = set()
    for key, value in document.items():
        paths.add(prefix + key)
        if key not in OPEN_OBJECTS:
            paths |= json_keys(value, f"{prefix}{key}.")
    return paths
