"""The commands, gathered."""

import importlib
import importlib.metadata
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .common import clear_errors

# Each command, with its module here and its function or group there.
COMMANDS = {
    "serve": ("serve", "serve"),
    "status": ("models", "status"),
    "load": ("models", "load"),
    "unload": ("models", "unload"),
    "reload": ("models", "reload"),
    "suggest": ("hub", "suggest"),
    "search": ("hub", "search"),
    "download": ("models", "download"),
    "settings": ("settings", "settings"),
    "log": ("log", "log"),
    "launch": ("launch", "launch"),
    "key": ("key", "app"),
    "service": ("service", "app"),
    "compare": ("lab", "compare"),
    "diagnose": ("lab", "diagnose"),
    "tune": ("lab", "tune"),
    "inspect": ("lab", "inspect"),
    "engine": ("engine", "app"),
    "machine": ("machine", "app"),
    "doctor": ("doctor", "doctor"),
    "repair": ("repair", "repair"),
}


class ImportedOnUse(Mapping[str, Any]):
    """Importing the whole console takes a second, which `status` or a Tab need not wait for."""

    def __getitem__(self, name: str) -> Any:
        module, member = COMMANDS[name]
        target = getattr(importlib.import_module(f".{module}", __package__), member)
        holder = typer.Typer(add_completion=False, rich_markup_mode=None)
        if isinstance(target, typer.Typer):
            holder.add_typer(target, name=name)
        else:
            holder.command(name)(target)
        return typer.main.get_group(holder).commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class Commands(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # A program may have added commands of its own to `app`.
        self.commands = ChainMap(self.commands, ImportedOnUse())  # type: ignore[arg-type]

    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: Any) -> Any:
        with clear_errors():
            return super().invoke(ctx)


app = typer.Typer(
    cls=Commands,
    help="An admin console for serving language and vision models locally with MLX.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        names = ("mlx-console", "mlx-vlm", "mlx")
        print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in names))
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the versions.")
    ] = False,
) -> None:
    pass
