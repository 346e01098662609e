"""The pages, one file each: what they show, and what their buttons do."""

from . import cache, chat, engines, login, models, overview, requests, runs, settings, trials

routes = [
    route
    for module in (overview, models, settings, requests, runs, cache, trials, engines, chat, login)
    for route in module.routes
]
