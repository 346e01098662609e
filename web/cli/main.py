"""The commands, gathered."""

import typer

from . import engine, lab, serve

app = typer.Typer(
    help="An admin console for serving language and vision models locally with MLX.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, lab.compare, lab.diagnose, lab.inspect):
    app.command()(command)
app.add_typer(engine.app, name="engine")
