"""The commands, gathered."""

import importlib.metadata
from typing import Annotated

import typer

from . import engine, lab, repair, serve

app = typer.Typer(
    help="An admin console for serving language and vision models locally with MLX.",
    no_args_is_help=True,
    add_completion=False,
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


for command in (serve.serve, lab.compare, lab.diagnose, lab.tune, lab.inspect, repair.repair):
    app.command()(command)
app.add_typer(engine.app, name="engine")
