"""Models whose folders are deleted, renamed or touched, and the files that are made from them."""

import fcntl
import json
import os
import shutil
import struct

import pytest

from mlx_console.backend.catalog import fingerprints
from mlx_console.backend.catalog.checkpoint import inspect
from mlx_console.backend.engines.registry import Engines
from mlx_console.backend.home import Home
from support.lab import add_fake
from support.running import command, prose, text_of, until


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny / "damped", tmp_path / "models/mine")


def test_a_loaded_model_answers_after_its_folder_has_gone_and_can_then_be_forgotten(start, folder):
    console = start("--model-dir", folder.parent)
    console.set("mine", aliases=["coder"], weight_bits=4)
    before = text_of(console.chat("coder", prose(600)))
    assert console.http.post("/api/models/forget", json={"model": "mine"}).status_code == 409
    folder.rename(folder.with_name("renamed"))
    assert "no longer on disk" in console.model("mine")["error"]
    assert (
        text_of(console.chat("mine", prose(600)))
        == text_of(console.chat("coder", prose(600)))
        == before
    )
    assert {"mine", "coder", "renamed"} <= {model.id for model in console.openai.models.list()}
    assert console.patch("renamed", aliases=["coder"]).status_code == 422
    assert console.operate("reload", "mine").status_code == 404
    assert "answers from memory" in console.http.get("/").text

    console.do("unload", "mine")
    assert console.post("mine").status_code == 404
    assert "/settings?model=mine" not in console.http.get("/").text.partition('id="recent"')[0]
    assert "No longer on disk" in console.http.get("/models").text
    console.api("POST", "models/forget", {"model": "mine"})
    assert "No longer on disk" not in console.http.get("/models").text
    assert (
        list((console.home / "quantized").iterdir()) == console.api("GET", "cache")["folders"] == []
    )
    assert len(console.requests(model="mine")) == 4


@pytest.mark.parametrize("gone", ["folder", "weights"])
@pytest.mark.long
def test_a_model_that_has_gone_gives_up_its_alias_and_its_engine(start, folder, gone):
    console = start("--model-dir", folder.parent)
    for name in ("first", "second"):
        add_fake(console.home, name)
    console.set("mine", aliases=["coder", "other-name"], engine="first")
    console.set("text", engine="second")
    assert "mine" in command(console.home, "engine", "remove", "first", status=2).stderr
    if gone == "folder":
        shutil.rmtree(folder)
        assert console.post("coder").status_code == 404
    else:
        (folder / "model.safetensors").unlink()
    console.set("text", aliases=["coder"])
    assert text_of(console.chat("coder")) == "All is quite well."
    assert console.settings("mine")["saved"]["aliases"] == ["other-name"]
    command(console.home, "engine", "remove", "first")
    assert "text" in command(console.home, "engine", "remove", "second", status=2).stderr


def test_an_error_goes_when_its_cause_has(quick):
    quick.set(memory_limit_gb=0.001)
    assert quick.post("text").status_code == 507
    assert quick.model("text")["state"] == "failed"
    quick.set(max_queue=5)
    assert "memory limit" in quick.model("text")["error"]
    quick.set(memory_limit_gb=None)
    assert (quick.model("text")["state"], quick.model("text")["error"]) == ("unloaded", None)
    add_fake(quick.home, "broken", "crash")
    quick.set("text", engine="broken")
    assert quick.post("text").status_code == 503
    quick.set("text", temperature=1)
    assert "this build is broken" in quick.model("text")["error"]
    quick.set("text", engine="fake")
    assert quick.model("text")["error"] is None


def test_unload_cancels_a_conversion_and_a_needed_copy_is_not_deleted(start):
    console = start()
    console.do("load", "damped")
    console.set("damped", weight_bits=4)
    for action in ("reload", "load"):
        console.operate(action, "damped", wait=False)
        until(lambda: console.api("GET", "jobs")["jobs"])
        console.do("unload", "damped")
        until(lambda: not console.api("GET", "jobs")["jobs"])
        assert console.model("damped")["state"] == "unloaded"
        assert (len(console.runs()), list((console.home / "quantized").iterdir())) == (1, [])

    console.do("load", "damped")
    console.do("unload", "damped")
    (copy,) = (console.home / "quantized").iterdir()
    refused = console.http.post("/models/copies/delete", data={"name": copy.name})
    assert refused.status_code == 409 and "would make it again" in refused.text
    console.set("damped", weight_bits=None)
    with Home(console.home).trial_lock.open("w") as as_a_trial_does:
        fcntl.flock(as_a_trial_does, fcntl.LOCK_EX)
        assert "trial" in console.http.post("/models/copies/delete", data={"name": copy.name}).text
    assert console.http.post("/models/copies/delete", data={"name": copy.name}).status_code == 204
    assert list((console.home / "quantized").iterdir()) == []


def test_a_group_size_that_does_not_suit_the_model_is_refused_when_saved(console):
    error = console.patch("smollm", weight_bits=4, weight_group_size=128).json()["error"]
    assert error["field"] == "weight_group_size"
    assert "128 does not divide 576. Sizes that do: 32, 64." in error["message"]
    assert console.patch("smollm", draft_model="a\0b").json()["error"]["field"] == "draft_model"
    assert console.http.post("/models/load", data={"model": "a\0b"}).status_code == 400


def test_an_engine_can_be_added_again_while_its_files_are_still_being_removed(
    tmp_path, monkeypatch
):
    home = tmp_path / "home"
    add_fake(home, "again", "slow=1")
    engines, remove = Engines(Home(home).engines), shutil.rmtree

    def slowly(*given, **options):
        add_fake(home, "again", "slow=2")
        remove(*given, **options)

    monkeypatch.setattr(shutil, "rmtree", slowly)
    engines.remove("again", [])
    assert engines.get("again").command[-1] == "slow=2"
    assert [path.name for path in engines.folder.iterdir()] == ["again"]


def test_attributes_cost_neither_the_cache_nor_the_copy(start, folder):
    console = start("--model-dir", folder.parent)
    console.set("mine", weight_bits=8)
    console.chat("mine", prose(600))
    until(lambda: list(console.home.glob("cache/*/*.sum")))
    console.stop()
    for file in folder.iterdir():
        file.chmod(0o640)  # it moves the change time, as an extended attribute does
    console.start()
    assert console.chat("mine", prose(600))["usage"]["prompt_tokens_details"]["cached_tokens"] > 590
    assert len(list((console.home / "quantized").iterdir())) == 1


@pytest.mark.parametrize("is_sampled", [False, True])
def test_one_changed_tensor_is_noticed_though_size_and_time_stay(
    folder, tmp_path, monkeypatch, is_sampled
):
    if is_sampled:
        monkeypatch.setattr(fingerprints, "READ_WHOLE_BYTES", 10)
        monkeypatch.setattr(fingerprints, "SMALL_FILE_BYTES", 100_000)

    def fingerprint():
        return fingerprints.Fingerprints(tmp_path / "seen").of(inspect("mine", folder, ""))

    weights = folder / "model.safetensors"
    first, status = fingerprint(), weights.stat()
    weights.chmod(0o640)
    assert fingerprint() == first
    with weights.open("r+b") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        tensors = json.loads(file.read(length))
        start, end = tensors[sorted(tensors)[len(tensors) // 2]]["data_offsets"]
        file.seek(8 + length + start)
        file.write(b"\1" * (end - start))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint() != first
