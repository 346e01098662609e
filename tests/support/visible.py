"""Holds browser tests to what a person can do: Playwright would also act on what is hidden or covered."""

import functools
import re

from playwright.sync_api import ElementHandle, Frame, Locator, Page

# Playwright checks for these that the element is visible and uncovered, unless it is forced.
CHECKED_ACTIONS = ("click", "dblclick", "tap", "hover", "check", "uncheck", "set_checked")
UNCHECKED_ACTIONS = (
    "set_input_files", "focus", "press", "press_sequentially", "type", "fill", "select_option",
)  # fmt: skip
SCRIPTED_ACTION = re.compile(
    r"\.(click|submit|requestSubmit|dispatchEvent|focus)\(|\.(value|checked|open)\s*=[^=]|htmx\."
)
# A library that a test loads into the page, such as axe, is longer.
LONGEST_SCRIPT = 10_000


def enforce(monkeypatch):
    for name in CHECKED_ACTIONS:
        monkeypatch.setattr(Locator, name, never_forced(getattr(Locator, name)))
    for name in UNCHECKED_ACTIONS:
        monkeypatch.setattr(Locator, name, never_forced(within_reach(getattr(Locator, name))))
    monkeypatch.setattr(Locator, "dispatch_event", refuse)
    for owner in (Page, Frame, ElementHandle):
        for name in (*CHECKED_ACTIONS, *UNCHECKED_ACTIONS, "dispatch_event"):
            monkeypatch.setattr(owner, name, refuse, raising=False)
    for owner in (Page, Frame, ElementHandle, Locator):
        monkeypatch.setattr(owner, "evaluate", only_reading(owner.evaluate))


def refuse(*arguments, **options):
    raise AssertionError("act as a person would: with a locator's click, fill and the like")


def never_forced(action):
    @functools.wraps(action)
    def act(locator, *arguments, **options):
        assert not options.get("force"), "a person cannot force an action"
        return action(locator, *arguments, **options)

    return act


def within_reach(action):
    @functools.wraps(action)
    def act(locator, *arguments, **options):
        locator.hover(timeout=options.get("timeout"))  # waits until the pointer can reach it
        return action(locator, *arguments, **options)

    return act


def only_reading(evaluate):
    @functools.wraps(evaluate)
    def read(owner, expression, *arguments, **options):
        if len(expression) < LONGEST_SCRIPT and SCRIPTED_ACTION.search(expression):
            refuse()
        return evaluate(owner, expression, *arguments, **options)

    return read
