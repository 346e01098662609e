"""What applying a trial's finding would change, and how much of it is in effect already."""

from dataclasses import dataclass
from typing import Any

from ..errors import NotFound
from ..settings.schema import ModelSettings
from ..store.tables import Trial
from ..workspace import Workspace
from . import variants
from .diagnose import profile_of_request
from .trial_requests import logged_ids

Values = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    """Values that a trial found for a model, or for the requests that name one of its profiles."""

    model: str
    values: Values
    profile: str | None = None


@dataclass(frozen=True)
class Standing:
    """A finding, against what is saved and running now."""

    finding: Finding
    # What to save for the model. A change to a profile is one to `profiles`.
    to_save: Values
    # Each value that would change, as it is and as it would be.
    unsaved: dict[str, tuple[Any, Any]]
    # The names of those that would change in the finding's profile.
    in_profile: list[str]
    is_profile_deleted: bool
    # The other values that the model's worker has, until it is reloaded.
    still_running: Values
    # The other values that other profiles give their own requests.
    overruled: dict[str, Values]
    # The other settings that were changed after the trial, which therefore did not test them.
    changed_since: list[str]


def fix_of(workspace: Workspace, trial: Trial) -> Finding:
    """Of a diagnosis or a tuning. Another checkpoint is no setting."""
    result = trial.result or {}
    found = result.get("fix") or result.get("changes") or {}
    values = {name: value for name, value in found.items() if name != "model"}
    return Finding(result.get("fix_model", trial.model), values, _profile_of(workspace, trial))


def _profile_of(workspace: Workspace, trial: Trial) -> str | None:
    result, request_ids = trial.result or {}, logged_ids(trial)
    if "fix_profile" in result or trial.kind != "diagnosis" or not request_ids:
        return result.get("fix_profile")
    try:  # a release did not store it
        return profile_of_request(workspace, request_ids[0])
    except NotFound:
        return None


def variants_of(trial: Trial) -> dict[int, Finding]:
    """Those of a comparison's variants that ran, by their position."""
    sides = enumerate((trial.result or {}).get("variants", []))
    return {
        position: Finding(side["model"], side["changes"])
        for position, side in sides
        if "changes" in side and not side["error"]
    }


def standing(workspace: Workspace, trial: Trial, finding: Finding, running: Values) -> Standing:
    """`running` has what the model's worker was started with, and is empty if there is none."""
    saved, wanted = workspace.settings.of(finding.model), finding.values
    profile = saved.profiles.get(finding.profile or "", {})
    now = saved.model_dump() | profile
    unsaved = {name: (now[name], value) for name, value in wanted.items() if now[name] != value}
    in_profile = [name for name in unsaved if name in profile]
    # The model's own value stays if the profile hides it, unless it is the same bad value.
    to_save = {name: value for name, (old, value) in unsaved.items() if getattr(saved, name) == old}
    if in_profile:
        fixed = _fixed_profile(saved.model_dump() | to_save, profile, wanted)
        to_save["profiles"] = saved.profiles | {finding.profile: fixed}
    then = ModelSettings().changed(workspace.settings.values_at(finding.model, trial.created_at))
    overruled = {
        name: _others(values, wanted)
        for name, values in saved.profiles.items()
        if name != finding.profile and _others(values, wanted)
    }
    return Standing(
        finding=finding,
        to_save=to_save,
        unsaved=unsaved,
        in_profile=in_profile,
        is_profile_deleted=bool(finding.profile) and finding.profile not in saved.profiles,
        still_running=_others(running, wanted),
        overruled=overruled,
        changed_since=[name for name in variants.changes_from(then, saved) if name not in wanted],
    )


def _others(values: Values, wanted: Values) -> Values:
    return {name: value for name, value in values.items() if wanted.get(name, value) != value}


def _fixed_profile(model: Values, profile: Values, wanted: Values) -> Values:
    """A value leaves the profile where the model's own is the right one."""
    fixed = dict(profile)
    for name in _others(profile, wanted):
        # Without its `thinking`, a profile would come under the model's `enable_thinking`.
        is_shielding = name == "thinking" and "enable_thinking" in model["template_variables"]
        if model[name] == wanted[name] and not is_shielding:
            del fixed[name]
        else:
            fixed[name] = wanted[name]
    return fixed
