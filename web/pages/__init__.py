"""The pages, one file each: what they show, and what their buttons do."""

from . import (
    cache,
    chat,
    compare,
    conversations,
    engines,
    forecast,
    keys,
    login,
    machines,
    models,
    notices,
    overview,
    profiles,
    requests,
    runs,
    settings,
    trials,
    usage,
)

PAGES = (
    overview,
    notices,
    models,
    settings,
    profiles,
    forecast,
    conversations,
    requests,
    usage,
    keys,
    runs,
    cache,
    compare,
    trials,
    engines,
    machines,
    chat,
    login,
)
routes = [route for module in PAGES for route in module.routes]
