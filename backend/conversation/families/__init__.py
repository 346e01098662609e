"""The families of models. Each file in this folder that has `FAMILIES` adds its own."""

import importlib
import pkgutil
import re

from .family import Family

ALL: list[Family] = sorted(
    (
        family
        for module in pkgutil.iter_modules(__path__)
        for family in getattr(importlib.import_module(f".{module.name}", __name__), "FAMILIES", ())
    ),
    key=lambda family: -family.rank,
)


def recognise(template: str, engine_parser: str | None = None) -> Family | None:
    """None if no family fits, or if the engine has found a call format that none of them has."""
    fitting = [f for f in ALL if all(re.search(mark, template) for mark in f.marks)]
    if engine_parser:
        fitting = [family for family in fitting + ALL if family.engine_parser == engine_parser]
    return next(iter(fitting), None)
