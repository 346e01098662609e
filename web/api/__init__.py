"""The JSON API under /api. A handler's annotations read its input, write its answer and describe both."""

from . import log, models, openapi, upkeep

OPERATIONS = [*models.api.operations, *log.api.operations, *upkeep.api.operations]
routes = [operation.route() for operation in OPERATIONS] + [openapi.route(OPERATIONS)]
