"""Take out the engine's HTTP middleware, which is for browsers, paused replies and clusters.

Only the console can reach a worker's socket, and it uses none of these. Together they parse each body
twice more, and pass each token through two more tasks.
"""

from mlx_vlm import server

from ..hooks import Setup


def install(setup: Setup) -> None:
    server.app.user_middleware.clear()
