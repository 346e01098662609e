"""What is asked of the Hub, and what is made of its answer."""

import asyncio
import hashlib
import os
from types import SimpleNamespace

import pytest

from mlx_console.backend.catalog import downloads
from mlx_console.backend.errors import BadRequest
from mlx_console.backend.planning import memory
from mlx_console.backend.worker.jobs import download
from support import fake_hub
from support.running import Running


@pytest.mark.parametrize(
    "text",
    [
        " org/Name-1.5B ",
        "https://huggingface.co/org/Name-1.5B/",
        "https://huggingface.co/org/Name-1.5B/tree/main",
        "https://huggingface.co/org/Name-1.5B/blob/main/config.json",
        "https://huggingface.co/org/Name-1.5B?library=mlx#usage",
        "http://www.HuggingFace.co/org/Name-1.5B/discussions/3",
        "hf.co/org/Name-1.5B.git",
    ],
)
def test_any_address_of_a_models_page_gives_its_id(text):
    assert downloads.hub_id(text) == "org/Name-1.5B"


@pytest.mark.parametrize(
    "text",
    ["https://huggingface.co/datasets/org/name", "https://example.com/org/name", "hf.co/../x"],
)
def test_any_other_address_is_refused(text):
    with pytest.raises(BadRequest, match="no Hugging Face id"):
        downloads.hub_id(text)


def test_a_file_above_the_hubs_limit_for_one_answer_comes_in_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr(download.constants, "MAX_HTTP_DOWNLOAD_SIZE", 50_000)
    data = os.urandom(120_000)
    lfs = SimpleNamespace(sha256=hashlib.sha256(data).hexdigest())
    file = SimpleNamespace(rfilename="model.safetensors", size=len(data), lfs=lfs)
    with fake_hub.serving({file.rfilename: data}) as hub:
        download._fetch(f"{hub.url}/org/good/resolve/main/{file.rfilename}", file, tmp_path, "main")
    assert (tmp_path / file.rfilename).read_bytes() == data
    assert [start for _, start in hub.fetched] == [0, 25_000, 50_000, 75_000]


def test_a_download_has_every_module_and_nothing_of_another_revision(tmp_path, monkeypatch):
    def fetch(files):
        with fake_hub.serving(files) as hub:
            monkeypatch.setenv("HF_ENDPOINT", hub.url)
            asyncio.run(downloads.download("org/good", tmp_path, lambda *progress: None))
        stored = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        return {name: path.read_bytes() for name, path in stored.items()}, dict(hub.fetched)

    folder = tmp_path / "org/good"
    first = {"config.json": b"[1]", "model.safetensors": b"1" * 50, "old.safetensors": b"1"}
    first |= {"modules.json": b'[{"path": "head"}]', "head/config.json": b"{}"}
    first |= {"3_Dense/model.safetensors": b"1", "12_Dense/model.safetensors": b"2"}
    assert fetch(first | {"onnx/config.json": b"{}"})[0] == first

    second = first | {"config.json": b"[2]", "model.safetensors": b"2" * 50}
    del second["old.safetensors"], second["3_Dense/model.safetensors"]
    (folder / "generation_config.json").write_bytes(b"mine")
    (folder / "model.safetensors.0123456789abcdef.incomplete").write_bytes(b"1" * 20)
    stored, fetched = fetch(second)
    assert stored == second | {"generation_config.json": b"mine"}
    assert fetched == {"modules.json": 0, "config.json": 0, "model.safetensors": 0}


@pytest.mark.skipif(memory.ON_MACOS, reason="a Mac does not widen the weights")
@pytest.mark.parametrize(
    ("dtype", "verdict"), [("BF16", "over the memory limit"), ("F32", "and it fits")]
)
@pytest.mark.long
def test_the_fit_counts_what_a_cpu_widens(tmp_path, tiny, dtype, verdict):
    files = fake_hub.files_of(tiny / "text") | {"model.safetensors": 10**9}
    with fake_hub.serving(files, parameters={dtype: 5 * 10**8}) as hub:
        console = Running(tmp_path / "home", env={"HF_ENDPOINT": hub.url})
        try:
            console.set(memory_limit_gb=1.5)
            assert verdict in console.http.post("/models/check", data={"model": "org/good"}).text
        finally:
            console.stop()
