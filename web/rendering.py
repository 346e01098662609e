from .failures import json_failure


def page_failure(r, e):
    return json_failure("", e)
