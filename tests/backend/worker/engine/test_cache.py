"""The prefix cache is never wrong and never loses prefill."""

import os
import shutil
import signal
import subprocess

import pytest

from support.caching import ask, same, sealed
from support.running import image, prose, until, user


def du(folder):
    return 1024 * int(subprocess.check_output(["du", "-sk", folder]).split()[0])


@pytest.fixture(autouse=True)
def empty_cache(console):
    console.api("DELETE", "cache")


@pytest.mark.parametrize("model", [pytest.param("text", marks=pytest.mark.long), "hybrid"])
def test_an_abandoned_prefill_resumes(console, model):
    console.set(model, prefill_step_size=256)
    prompt = prose(12_000)  # long enough to leave in time on a busy machine
    uninterrupted, _ = ask(console, model, prompt)
    console.api("DELETE", "cache")
    with console.connect(model, prompt, logprobs=True):
        until(lambda: (console.last_when("prefill", "queued")["prefilled_tokens"] or 0) > 7000)
    abandoned = console.last_when("cancelled")
    assert abandoned["cached_tokens"] == 0
    assert abandoned["prefilled_tokens"] < 0.9 * len(prompt)
    retried, cached = ask(console, model, prompt)
    assert 0.9 * abandoned["prefilled_tokens"] <= cached <= abandoned["prefilled_tokens"] + 512
    assert retried == same(uninterrupted)
    assert console.last()["retry_of"] == abandoned["id"]


def test_a_short_prompt_writes_no_more_than_its_own_size(console):
    ask(console, "text", prose(20, 7))
    (entry,) = sealed(console)
    per_token = console.runs("text")[0]["facts"]["kv"]["bytes_per_token"]
    assert entry.stat().st_size < console.last()["prompt_tokens"] * per_token


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)


def zero_a_range(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    path.write_bytes(data)


def spoil_the_header(path):
    path.write_bytes(path.read_bytes().replace(b'"shape":[1,', b'"shape":[9,', 1))


@pytest.mark.parametrize("model", ["other", "damped-hybrid"])
def test_a_damaged_entry_is_a_miss_and_is_removed(console, model):
    console.set(model, hot_cache_gb=0)  # so that every hit comes from disk
    prompt = prose(600)
    cold, _ = ask(console, model, prompt)
    for damage in (flip_a_bit, zero_a_range, spoil_the_header):
        sealed(console)
        warm, cached = ask(console, model, prompt)
        assert cached > 590 and warm == same(cold)
        files = sealed(console)
        for file in files:
            damage(file)
        damaged = {file.read_bytes() for file in files}
        assert ask(console, model, prompt) == (same(cold), 0), damage.__name__
        assert not damaged & {file.read_bytes() for file in sealed(console)}
    assert "damaged cache entry" in " ".join(console.api("GET", "cache")["warnings"])


@pytest.mark.parametrize("scheme", ["uniform", "turboquant"])
@pytest.mark.parametrize("model", ["damped", "hybrid"])
def test_quantized_kv_comes_back_from_disk_bit_for_bit(console, model, scheme):
    console.reload(model, kv_bits=4, kv_scheme=scheme, hot_cache_gb=0)
    cold, _ = ask(console, model, prose(300))
    sealed(console)
    warm, cached = ask(console, model, prose(300))
    assert cached > 290 and warm == same(cold)


def test_the_cache_outlives_a_restart_but_not_the_weights(start, tiny, tmp_path):
    folder = shutil.copytree(tiny / "text", tmp_path / "my 模型" / "org" / "swapped")
    console, prompt = start("--model-dir", folder.parent.parent), prose(600)
    cold, _ = ask(console, "org/swapped", prompt)
    assert {file.stat().st_mode & 0o777 for file in sealed(console)} == {0o600}
    console.restart()
    warm, cached = ask(console, "org/swapped", prompt)
    assert cached > 590 and warm == same(cold)

    weights, before = folder / "model.safetensors", (folder / "model.safetensors").stat()
    weights.write_bytes((tiny / "other" / "model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    console.do("reload", "org/swapped")
    swapped, cached = ask(console, "org/swapped", prompt)
    assert console.last()["cache_miss"]["cause"] == "settings_changed"
    assert (swapped, cached) == (same(ask(console, "other", prompt)[0]), 0)
    folders = console.api("GET", "cache")["folders"]
    assert sorted(f["usable"] for f in folders if f["model"] == "org/swapped") == [False, True]


def test_a_worker_killed_during_a_write_gives_the_cold_answer(console):
    prompt = prose(4000, seed=3)
    cold, _ = ask(console, "text", prompt)
    sealed(console)
    console.api("DELETE", "cache")
    pid = console.model("text")["pid"]
    with console.connect("text", prompt):
        until(lambda: list(console.home.glob("cache/*/*.safetensors")), pause=0)
        os.kill(pid, signal.SIGKILL)
    until(lambda: console.model("text")["state"] == "failed")
    assert ask(console, "text", prompt)[0] == same(cold)
    assert all(file.name.count(".") == 1 for file in sealed(console))


@pytest.mark.long
def test_one_cap_holds_over_models_and_settings_and_clearing_removes_the_files(start):
    console = start()
    console.set(ssd_cache_gb=0.01)
    for bits in (None, 8):
        for model in ("text", "other"):
            console.reload(model, kv_bits=bits)
            for seed in range(3):
                cold, _ = ask(console, model, prose(700, seed))
                sealed(console)
                assert du(console.home / "cache") <= 10_000_000
            assert ask(console, model, prose(700, seed))[0] == same(cold)
    report = console.api("GET", "cache")
    assert report["disk_bytes"] == du(console.home / "cache") > 5_000_000
    oldest = next(
        f for f in report["folders"] if (f["model"], f["settings"]["kv_bits"]) == ("text", None)
    )
    assert oldest["entries"] == 0
    console.set(ssd_cache_gb=0.008)
    assert du(console.home / "cache") <= 8_000_000
    left = console.api("DELETE", "cache", model="other")["folders"]
    assert {folder["model"] for folder in left if folder["entries"]} <= {"text"}
    console.api("DELETE", "cache")
    assert not [path for path in console.home.glob("cache/**/*") if path.is_file()]
    assert ask(console, "other", prose(700, 2))[1] == 0


def test_an_unusable_folder_costs_speed_only(console):
    def warning():
        return " ".join(console.api("GET", "cache")["warnings"])

    cold, _ = ask(console, "text", prose(300, 1))
    sealed(console)
    shutil.rmtree(console.home / "cache")
    assert ask(console, "text", prose(300, 1))[0] == same(cold)
    assert "was deleted" in warning()

    console.set(min_free_disk_gb=1_000_000)
    ask(console, "text", prose(300, 2))
    until(lambda: "min_free_disk_gb" in warning())
    console.set(min_free_disk_gb=0)

    shutil.rmtree(console.home / "cache")
    (console.home / "cache").write_text("in the way, even for root")
    ask(console, "text", prose(300, 3))
    until(lambda: "cannot be written" in warning() and "min_free" not in warning())
    console.do("reload", "text")
    assert console.settings("text")["running"]["ssd_cache"] is False
    assert ask(console, "text", prose(300, 1))[0] == same(cold)
    (console.home / "cache").unlink()


@pytest.mark.long
def test_earlier_images_are_neither_encoded_nor_prefilled_again(console):
    def turns(*colours):
        messages = []
        for colour in colours:
            messages += user([image(colour, 256), {"type": "text", "text": prose(40)}])
            messages.append({"role": "assistant", "content": "Seen."})
        return messages[:-1]

    def encoded():
        notes = [note for note in console.last()["notes"] if "encoded" in note]
        return int(notes[0].split()[-1][:-1]) if notes else 0

    console.reload("vision", prefix_cache=False, image_cache_mb=0, prefill_step_size=4096)
    reference, _ = ask(console, "vision", turns("red", "green", "blue"))
    ask(console, "vision", turns("red"))
    assert encoded() == 1, "images were held beyond image_cache_mb"

    console.reload(
        "vision",
        prefix_cache=True,
        image_cache_mb=10,
        prefill_step_size=48,
        image_cache_minutes=0.1,
    )
    ask(console, "vision", turns("red", "green"))
    two = console.last()["prompt_tokens"]
    three, cached = ask(console, "vision", turns("red", "green", "blue"))
    assert (three, encoded()) == (same(reference), 1)
    assert cached > two - 16

    _, cached = ask(console, "vision", turns((255, 0, 1), "green", "blue"))
    assert (cached, encoded()) == (0, 1)
    assert console.last()["cache_miss"]["detail"].startswith("image 1 differs")
    until(lambda: not console.model("vision")["mlx"]["image_cache"])
