"""Every id that a page can ask the catalogue for, and the catalogue's entries."""

import ast
from typing import get_args

from babel.messages import pofile

from mlx_console.backend.catalog.checkpoint import Kind
from mlx_console.backend.common.jobs import JobKind
from mlx_console.backend.engines.registry import EngineKind
from mlx_console.backend.home import PROJECT
from mlx_console.backend.hub import suggestions
from mlx_console.backend.lab.plans.diagnose.diagnosis import SYMPTOMS
from mlx_console.backend.lab.reports.comparison import OutputVerdict
from mlx_console.backend.lab.trials import TrialPlan
from mlx_console.backend.lab.verdicts import Verdict
from mlx_console.backend.machines.states import Condition
from mlx_console.backend.settings.schema import ConsoleSettings, ModelSettings
from mlx_console.backend.store.tables import STATUSES, TrialStatus
from mlx_console.backend.supervisor.run import StartReason
from mlx_console.backend.supervisor.slot import State
from mlx_console.backend.wire.messages import QUOTE
from mlx_console.web import languages, rendering
from mlx_console.web.pages.requests import STAGES


def chinese():
    """A text with a plural goes by that, since it has all of the slots."""
    with languages.CATALOGS[languages.CHINESE].open("rb") as file:
        entries = [entry for entry in pofile.read_po(file) if entry.id]
    plain = {entry.id: entry.string for entry in entries if not entry.pluralizable}
    return plain | {entry.id[1]: entry.string[0] for entry in entries if entry.pluralizable}


def template_texts():
    """Each as its id, with its plural if it has one."""
    templates = rendering.environment(languages.ENGLISH)
    for path in (PROJECT / "templates").rglob("*.html"):
        for _, function, found in templates.extract_translations(path.read_text()):
            if function == "ngettext":
                yield found[:2]
            else:
                yield (found if isinstance(found, str) else found[0],)


def message_calls():
    """Each `Message(...)` in the source, with its place."""
    for path in [*(PROJECT / "backend").rglob("*.py"), *(PROJECT / "web").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Message":
                yield f"{path.relative_to(PROJECT)}:{node.lineno}", node


def wanted_ids():
    ids = {call.args[0].value for _, call in message_calls()} | {QUOTE}
    ids |= {forms[-1] for forms in template_texts()}
    for option in (ModelSettings.options | ConsoleSettings.options).values():
        ids |= {option.group, option.label, option.help, option.unset}
    # The API's own words, which pages show translated.
    for words in (
        Kind,
        EngineKind,
        JobKind,
        Condition,
        State,
        StartReason,
        TrialStatus,
        Verdict,
        OutputVerdict,
    ):
        ids.update(get_args(words))
    ids.update(entry.why for entry in suggestions.entries())
    ids.update(plan.kind for plan in get_args(TrialPlan))
    return ids | {*STATUSES, *STAGES, *SYMPTOMS}
