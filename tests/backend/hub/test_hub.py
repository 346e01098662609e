"""The search and the check before a download, on the fake Hub."""

import json
import socket

import pytest
from mlx_vlm.tools.registry import _infer_tool_parser

from mlx_console.backend import wire
from mlx_console.backend.catalog import checkpoint
from mlx_console.backend.conversation.dialect import Rules, dialect_of
from mlx_console.backend.hub import suggestions
from mlx_console.backend.planning import memory
from mlx_console.backend.settings.saved import DEFAULTS
from support import fake_hub, lora
from support.fake_hub import Repository, files_of
from support.running import Running, command, until

GB = 10**9
LIMIT_GB = 12
WEIGHTS = "model.safetensors"


def changed(files, **config):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | config).encode()}


@pytest.fixture(scope="module")
def hub(tiny, real_templates, tmp_path_factory):
    text, vision = files_of(tiny / "text"), files_of(tiny / "vision")
    template = {"chat_template.jinja": real_templates["qwen3_8"].encode()}

    def real(config, size, tensor):
        index = json.dumps({"weight_map": {tensor: WEIGHTS}}).encode()
        files = {"config.json": (suggestions.FOLDER / f"configs/{config}.json").read_bytes()}
        files |= {WEIGHTS: size, f"{WEIGHTS}.index.json": index, "tokenizer.json": 10**7}
        return changed(files | template, quantization={"bits": 4, "group_size": 64})

    tower, language = "vision_tower.blocks.0.weight", "language_model.model.norm.weight"
    own_code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    adapter = tmp_path_factory.mktemp("hub") / "adapter"
    repositories = {
        "mlx/qwen-9b": Repository(real("Qwen3.5-9B", 6 * GB, tower), None, 5, ["mlx"]),
        "mlx/qwen-27b": Repository(real("Qwen3.8-27B", 16 * GB, tower), None, 9, ["mlx"]),
        "mlx/no-tower": Repository(real("Qwen3.5-9B", 5 * GB, language)),
        "org/qwen-original": Repository(text | {WEIGHTS: 54 * GB}, downloads=1000),
        "org/qwen-throttled": Repository(text, {"BF16": GB, "F8_E4M3": GB}, 50, throttled=True),
        "org/qwen-gguf": Repository({"q4.gguf": GB}, downloads=9999),
        "org/vision": Repository(vision),
        "org/bad-index": Repository(vision | {f"{WEIGHTS}.index.json": b""}),
        "org/bad-modules": Repository(
            changed(text, model_type="bert") | {"modules.json": b'{"a": 1}'}
        ),
        "org/wide": Repository(text, {"BF16": 10**9}),
        "org/drafter": Repository(files_of(tiny / "dflash")),
        "org/adapter": Repository(
            files_of(lora.write_peft(adapter, lora.random_factors(tiny / "text")))
        ),
        "org/terms": Repository(text, gated=True),
        "org/unknown": Repository(changed(text, model_type="unheard_of")),
        "org/awq": Repository(changed(text, quantization_config={"quant_method": "awq"})),
        "org/own-code": Repository(
            {name: text[name] for name in ("config.json", WEIGHTS)}
            | {"tokenizer_config.json": json.dumps(own_code).encode(), "vocab.txt": b"a"}
        ),
        "org/bad-config": Repository(text | {"config.json": b"{"}),
        "org/no-tokenizer": Repository({name: text[name] for name in ("config.json", WEIGHTS)}),
        "org/one-shard": Repository(text | {"model-00001-of-00002.safetensors": 1}),
    }
    repositories |= {f"org/many-{n}": Repository(text, downloads=100 + n) for n in range(25)}
    repositories["mlx/many"] = Repository(text, tags=["mlx"])
    with fake_hub.serving(text, {"F32": 1}, others=repositories) as hub:
        yield hub


@pytest.fixture(scope="module")
def console(hub, tmp_path_factory):
    console = Running(tmp_path_factory.mktemp("hub") / "home", env={"HF_ENDPOINT": hub.url})
    console.set(memory_limit_gb=LIMIT_GB)
    yield console
    console.stop()


def about(console, model_id):
    return console.api("GET", "hub/model", id=model_id)


def test_a_model_is_described_without_its_weights(console, hub):
    hub.fetched.clear()
    found = about(console, "https://huggingface.co/mlx/qwen-9b/tree/main")
    assert 6 * GB < found.pop("size_bytes") < 6.1 * GB
    # The weights leave under 6 GB, and a token's KV takes 32 kB, or twice that on a CPU.
    assert 30_000 < found.pop("context_tokens") < 6 * GB / 32_768
    assert found == {
        "id": "mlx/qwen-9b",
        "kind": "vision",
        "calls_tools": True,
        "sees_images": True,
        "gated": False,
        "problem": None,
    }
    assert {name for name, _ in hub.fetched} == {
        "config.json",
        "chat_template.jinja",
        f"{WEIGHTS}.index.json",
    }


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_id", "kind"),
    [
        ("org/vision", "vision"),
        ("org/bad-index", "vision"),
        ("mlx/no-tower", "text"),
        ("org/drafter", "drafter"),
        ("org/adapter", "adapter"),
    ],
)
def test_its_kind_is_told(console, model_id, kind):
    found = about(console, model_id)
    assert (found["kind"], found["sees_images"], found["problem"]) == (kind, kind == "vision", None)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_id", "cause"),
    [
        ("mlx/qwen-27b", "over the memory limit of 12"),
        ("org/qwen-gguf", "no safetensors weights"),
        ("org/terms", "is gated"),
        ("org/gated", "is gated"),
        ("org/unknown", "architecture 'unheard_of'"),
        ("org/awq", "quantized with awq"),
        ("org/own-code", "is Python code"),
        ("org/bad-config", "config.json is not valid JSON"),
        ("org/bad-modules", "modules.json is not a JSON list"),
        ("org/no-tokenizer", "no tokenizer"),
        ("org/one-shard", "Only 1 of its 2 weight files"),
    ],
)
def test_what_cannot_be_served_is_told_and_not_downloaded(console, hub, model_id, cause):
    hub.fetched.clear()
    found = about(console, model_id)
    assert cause in found["problem"] and not found["context_tokens"]
    assert found["gated"] == (cause == "is gated")
    assert bool(found["size_bytes"]) == (model_id not in ("org/gated", "org/qwen-gguf"))
    job = console.api("POST", "models/download", {"model": model_id})
    jobs = until(lambda: [one for one in console.api("GET", "jobs")["jobs"] if one["error"]])
    assert cause in jobs[0]["error"]
    console.api("DELETE", f"jobs/{job['id']}")
    assert WEIGHTS not in dict(hub.fetched)
    assert not (console.home / "models" / model_id).exists()


@pytest.mark.long
def test_a_download_can_be_forced(console, hub, tmp_path):
    serve = ["serve", "--port", 0, "--model", "org/unknown"]
    refused = command(tmp_path / "home", *serve, env={"HF_ENDPOINT": hub.url}, status=2)
    assert "mlx-console download --force org/unknown" in refused.stderr
    command(console.home, "download", "--force", "org/unknown")
    folder = console.home / "models/org/unknown"
    on_disk = checkpoint.inspect("org/unknown", folder, "").under(DEFAULTS)
    assert on_disk.problem == about(console, "org/unknown")["problem"]
    console.http.post("/models/delete", data={"model": "org/unknown"})


@pytest.mark.long
def test_the_context_is_the_forecast_of_the_downloaded_model(console):
    console.set(memory_limit_gb=0.24)
    before = about(console, "org/good")
    command(console.home, "download", "org/good")
    after = console.api("GET", "forecast", model="org/good")["largest_context"]
    console.set(memory_limit_gb=LIMIT_GB)
    assert 0 < after < about(console, "org/good")["context_tokens"]
    assert before["context_tokens"] == pytest.approx(after, rel=0.02)


@pytest.mark.parametrize(
    ("query", "status"), [({"id": "a/b"}, 404), ({"id": "../x"}, 400), ({}, 400)]
)
def test_a_wrong_id_is_an_error(console, query, status):
    assert console.http.get("/api/hub/model", params=query).status_code == status


@pytest.mark.long
@pytest.mark.skipif(memory.ON_MACOS, reason="a Mac does not widen the weights")
def test_settings_that_a_model_still_has_count(console):
    command(console.home, "download", "org/wide")
    console.set("org/wide", context_length=100)
    console.set(memory_limit_gb=0.2)
    too_large = about(console, "org/wide")["problem"]
    console.set(memory_limit_gb=LIMIT_GB)
    assert about(console, "org/wide")["context_tokens"] == 100
    assert "float32 on a CPU" in too_large


def test_whether_a_model_calls_tools_is_what_the_engine_will_find(real_templates, tmp_path):
    told = set()
    for name, template in real_templates.items():
        (tmp_path / "chat_template.jinja").write_text(template)
        model = checkpoint.Model(name, tmp_path, "", kind="text", config={"model_type": "llama"})
        known = wire.ToolFormat(_infer_tool_parser(template), None, False, None)
        loaded = dialect_of(template, Rules(), known, is_mlx=True)
        assert model.calls_tools != loaded.lacks_call_format, name
        told.add((model.calls_tools, "tool_calls" in template))
    assert {(True, True), (False, True), (False, False)} <= told


def search(console, hub, *words):
    done = command(console.home, "search", *words, "--json", env={"HF_ENDPOINT": hub.url})
    return json.loads(done.stdout)["models"]


def test_a_search_has_conversions_first_and_says_what_fits(console, hub):
    found = [
        (
            one["id"],
            one["size_bytes"] and round(one["size_bytes"] / GB),
            one["fits"],
            one["downloads"],
        )
        for one in search(console, hub, "QWEN")
    ]
    assert found == [
        ("mlx/qwen-27b", 16, False, 9),
        ("mlx/qwen-9b", 6, True, 5),
        ("org/qwen-original", 54, False, 1000),
        ("org/qwen-throttled", 3, True, 50),
        ("org/qwen-gguf", None, False, 9999),
    ]


@pytest.mark.long
def test_a_search_takes_several_words_and_finds_a_rare_conversion(console, hub):
    assert [one["id"] for one in search(console, hub, "9b", "qwen")] == ["mlx/qwen-9b"]
    assert search(console, hub, "nothing & <more>") == []
    found = [one["id"] for one in search(console, hub, "many")]
    assert (found[:2], len(found)) == (["mlx/many", "org/many-24"], 20)


@pytest.mark.long
def test_a_hub_that_cannot_be_reached_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        failed = command(tmp_path, "search", "qwen", env=env, status=1)
    assert "Hugging Face could not be searched" in failed.stderr
    assert "Search by words" in command(tmp_path, "search", " ", status=2).stderr
