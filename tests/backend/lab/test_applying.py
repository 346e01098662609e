"""A finding is saved where its value lives."""

import time

import pytest

from mlx_console.backend.home import Home
from mlx_console.backend.lab.applying import Finding, standing
from mlx_console.backend.settings.saved import DEFAULTS
from mlx_console.backend.store.tables import Trial
from mlx_console.backend.workspace import Workspace

FIX = Finding("m", {"top_k": None}, profile="p")


@pytest.fixture
def against(tmp_path):
    workspace = Workspace(Home(tmp_path / "home"), [])

    def against(saved, finding=FIX, running=None):
        trial = Trial(kind="", model="m", created_at=time.time(), status="done", pid=1, title="")
        workspace.settings.save("m", DEFAULTS.changed(saved))
        return standing(workspace, trial, finding, running or {})

    return against


@pytest.mark.parametrize(
    ("model", "profile", "to_save"),
    [
        (None, {"top_k": 3, "min_p": 0.1}, {"profiles": {"p": {"min_p": 0.1}}}),
        (3, {"min_p": 0.1}, {"top_k": None}),
        (3, {"top_k": 3}, {"top_k": None, "profiles": {"p": {}}}),
        (40, {"top_k": 3}, {"profiles": {"p": {"top_k": None}}}),
        (40, {"top_k": None}, {}),
    ],
)
def test_the_profiles_requests_get_the_value(against, model, profile, to_save):
    saved = {"top_k": model, "profiles": {"p": profile}}
    found = against(saved)
    assert (found.to_save, bool(found.unsaved)) == (to_save, bool(to_save))
    fixed = DEFAULTS.changed(saved | to_save)
    assert fixed.under_profile(fixed.profiles["p"]).top_k is None


def test_a_profiles_thinking_goes_on_overruling_the_models_variable(against):
    saved = {"template_variables": {"enable_thinking": True}, "profiles": {"p": {"thinking": "on"}}}
    found = against(saved, Finding("m", {"thinking": "auto"}, "p"))
    assert found.to_save == {"profiles": {"p": {"thinking": "auto"}}}


def test_what_stands_in_a_findings_way(against):
    finding = Finding("m", {"top_k": None, "kv_bits": None}, "gone")
    saved = {"min_p": 0.1, "profiles": {"a": {"top_k": 3}, "b": {"min_p": 0.2}}}
    found = against(saved, finding, running={"kv_bits": 2, "max_concurrent": 1})
    assert found.is_profile_deleted and found.unsaved == {}
    assert found.still_running == {"kv_bits": 2}
    assert found.overruled == {"a": {"top_k": 3}}
    assert found.changed_since == ["min_p"]
