"""Nothing that a waiting or running trial needs can be removed."""

import contextlib
import shutil

import pytest

from mlx_console.backend.home import Home, try_lock
from support.lab import add_fake
from support.running import command, until


@contextlib.contextmanager
def waiting(console, path, **form):
    """A trial that waits for its turn, and is cancelled afterwards."""
    with Home(console.home).trial_lock.open("w") as lock:
        assert try_lock(lock)
        started = console.http.post(path, data=form)
        assert started.status_code == 303, started.text
        yield
        (job,) = console.api("GET", "jobs")["jobs"]
        console.http.delete(f"/api/jobs/{job['id']}")
        until(lambda: not console.api("GET", "jobs")["jobs"])


def remove_engine(console, name):
    return console.http.post("/engines/remove", data={"name": name}).status_code


def test_the_engines_of_a_comparison(console):
    add_fake(console.home, "needed")
    add_fake(console.home, "spare")
    console.http.post(
        "/compare/estimate", data={"model": "text", "variants": "saved\nengine=spare"}
    )
    with waiting(console, "/compare", model="text", variants="default\nengine=needed"):
        assert (remove_engine(console, "needed"), remove_engine(console, "spare")) == (409, 204)
        assert "a trial" in command(console.home, "engine", "remove", "needed", status=2).stderr
    assert remove_engine(console, "needed") == 204


def test_the_engines_of_a_diagnosis(console):
    for name in "abc":
        add_fake(console.home, name)
    console.reload("text", engine="a")
    console.chat("text")
    console.set("text", engine="builtin")
    console.do("unload", "text")
    with waiting(console, f"/requests/{console.last()['id']}/diagnose", engines="a,b,c"):
        assert [remove_engine(console, name) for name in "abc"] == [409] * 3


def test_the_machines_of_a_comparison(console, own_models, splittable):
    model = "to-split"
    shutil.copytree(min(splittable.glob("*llama*")), own_models / model)
    command(console.home, "machine", "add", "second", "--local")
    with waiting(console, "/compare", model=model, variants="default\nmachines=second"):
        assert console.http.post("/machines/remove", data={"name": "second"}).status_code == 409


@pytest.mark.parametrize(
    ("checkpoint", "path", "form"),
    [
        ("text", "/compare", {"model": "me/it", "variants": "default\nkv_bits=8"}),
        ("text", "/compare", {"model": "text", "variants": "default\nmodel=me/it"}),
        ("text", "/compare", {"model": "text", "variants": "default\nmodel=me/it,engine=0.7.0"}),
        (
            "dflash",
            "/compare",
            {"model": "hybrid", "variants": "default\nspeculation=dflash,draft_model=me/it"},
        ),
        ("dflash", "/tune", {"model": "hybrid", "goal": "speed"}),
    ],
)
def test_a_downloaded_model_or_drafter(console, tiny, checkpoint, path, form):
    shutil.copytree(tiny / checkpoint, console.home / "models/me/it")
    console.http.get("/v1/models")  # which looks for models anew

    def delete():
        return console.http.post("/models/delete", data={"model": "me/it"})

    with waiting(console, path, **form):
        assert "A trial needs me/it" in delete().text
    assert delete().status_code == 204
