"""Whether a model's setting has an effect: on its kind, its engine, this machine and its other values."""

import sys
from dataclasses import replace
from typing import Any

from ...backend.catalog.checkpoint import Model
from ...backend.console import Console
from ...backend.engines.registry import Engine
from ...backend.lab.variants import WithModel
from ...backend.planning import fit, split
from ...backend.settings.options import Option
from ...backend.settings.schema import EVERY_KIND
from ...backend.store.tables import Run
from .controls import found_choices, text_of

# By another setting's name, the texts in its field under which a setting has no effect.
IdleWhen = dict[str, list[str]]


class Relevance:
    def __init__(self, console: Console, model_id: str) -> None:
        self.found = found_choices(console, model_id)
        self._model = console.missing.get(model_id)
        self._saved = console.settings.of(model_id)
        self._engines = console.workspace.engines.for_local_models()
        self._is_attached = console.catalog.server_of(model_id) is not None

    def has_effect(self, name: str) -> bool:
        """Under the saved settings."""
        return self.is_possible(name) and not any(
            text_of(getattr(self._saved, other)) in texts
            for other, texts in self.idle_when(name).items()
        )

    def suits_model(self, name: str) -> bool:
        """Whether it can have an effect on this kind of model, under any other values."""
        kind = text_of(self._saved.kind)
        return self.is_possible(name) and kind not in self.idle_when(name).get("kind", [])

    def is_possible(self, name: str) -> bool:
        """False if no change in the form would give it an effect."""
        option = WithModel.options[name]
        if self._is_attached:
            return name in fit.FOR_ATTACHED and option.engines == "any"
        if option.platform not in (None, sys.platform):
            return False
        if option.under:
            return self.is_possible(option.under)
        match name:
            case "weight_bits":
                return not self._model.quantization
            case "kv_bits":
                return not self._model.text_value("kv_lora_rank")  # see `fit.check_model`
            case "machines":
                return bool(self.found["machines"])
        return True

    def idle_when(self, name: str) -> IdleWhen:
        """A setting that is under another has no effect wherever that one has none."""
        option = WithModel.options[name]
        pairs = [("kind", kind) for kind in self._kinds_without(option)]
        if not self._is_attached:
            pairs += [("engine", one.name) for one in self._engines if not _runs(one, option)]
        if name in split.LACKING:
            pairs += [("machines", group) for group in self.found["machines"]]
        if option.idle_when:
            other, value = option.idle_when
            pairs.append((other, text_of(value)))
        idle: IdleWhen = {}
        if option.under:
            idle = self.idle_when(option.under)
            pairs.append((option.under, text_of(WithModel.off_value(option.under))))
        for other, text in dict.fromkeys(pairs):
            if text not in idle.setdefault(other, []):
                idle[other].append(text)
        return idle

    def _kinds_without(self, option: Option) -> list[str]:
        """The empty choice is the detected kind, which is known only while no other is saved."""
        choices = {kind: self._kinds_as(kind) for kind in EVERY_KIND}
        if self._model.kind in EVERY_KIND and self._saved.kind is None:
            choices[""] = _kinds_served(self._model)
        return [choice for choice, kinds in choices.items() if kinds.isdisjoint(option.kinds)]

    def _kinds_as(self, kind: str) -> set[str]:
        if kind == "reranker" and replace(self._model, kind="reranker").generates:
            return {kind, "text"}
        return {kind}


def settings_of_run(console: Console, run: Run) -> dict[str, Any]:
    """Without those that mean nothing to its kind of model, where that is still known."""
    values = run.settings or run.asked
    model = console.catalog.find(run.model)
    if (
        model is None
        or model.kind is None
        or run.asked.get("kind") != console.settings.of(run.model).kind
    ):
        return values
    kinds = _kinds_served(model)
    idle = [name for name, one in WithModel.options.items() if kinds.isdisjoint(one.kinds)]
    return {name: value for name, value in values.items() if name not in idle}


def _kinds_served(model: Model) -> set[str]:
    """Some rerankers write replies too, and an attached server's model may see images."""
    kinds = {str(model.kind)}
    if model.generates:
        kinds.add("text")
    if model.chats and model.may_take_images:
        kinds.add("vision")
    return kinds


def _runs(engine: Engine, option: Option) -> bool:
    if option.engines == "builtin":
        return engine.kind == "builtin"
    if engine.is_foreign:
        return option.engines == "any" and option.feature is None
    if engine.trial is None:  # the built-in one, or one that has not been tried yet
        return True
    if option.engines == "step loop":
        return engine.runs_loop
    return option.feature is None or option.feature in engine.features
