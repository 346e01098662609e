"""The pages, one file each: what they show, and what their buttons do."""

from . import (
    cache,
    chat,
    compare,
    engines,
    forecast,
    login,
    models,
    notices,
    overview,
    requests,
    runs,
    settings,
    trials,
)

PAGES = (
    overview,
    notices,
    models,
    settings,
    forecast,
    requests,
    runs,
    cache,
    compare,
    trials,
    engines,
    chat,
    login,
)
routes = [route for module in PAGES for route in module.routes]
