"""`python -m mlx_console.web.cli`, for a service, which has no PATH to find the command on."""

from .main import app

app(prog_name="mlx-console")
