"""/v1/audio/transcriptions, on openai/whisper-tiny."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import public_models, speech
from support.keys import new_holder
from support.lab import add_fake
from support.other_server import OtherServer
from support.running import command, until
from support.speech import DATA, SENTENCE, silence, spoken, wav, words

MODEL = "openai/whisper-tiny"
ROUTE = "/v1/audio/transcriptions"
WAV = (DATA / "window.wav").read_bytes()
TWICE = wav(np.concatenate([spoken(), silence(67), spoken()]))


@pytest.fixture(scope="module", autouse=True)
def whisper(own_models):
    public_models.link_files(*public_models.WHISPER, own_models / MODEL)
    return own_models / MODEL


def post(client, audio=WAV, route=ROUTE, **fields):
    files = {"file": ("blob", audio)}
    return getattr(client, "http", client).post(route, data={"model": MODEL} | fields, files=files)


def test_a_sentence_is_transcribed_through_the_sdk_and_logged_without_its_audio(console):
    with (DATA / "window.wav").open("rb") as file:
        raw = console.openai.audio.transcriptions.with_raw_response.create(model=MODEL, file=file)
    answer = raw.parse()
    assert words(answer.text) == SENTENCE
    assert (answer.usage.type, answer.usage.seconds) == ("duration", 4)
    assert console.model(MODEL)["kind"] == "transcription"
    number = raw.headers["x-request-id"]
    logged = console.api("GET", f"requests/{number}")
    assert (logged["status"], logged["preview"]) == ("done", answer.text)
    assert logged["parameters"]["language"] == "en"
    assert len(str(logged)) < 3000
    page = console.http.get(f"/requests/{number}").text
    assert answer.text in page and "window.wav" in page and "/replay" not in page
    assert "keeps no audio" in console.http.post(f"/requests/{number}/replay").text
    assert answer.text in console.http.get("/requests/export.jsonl").text
    assert console.http.get("/compare", params={"request": number}).status_code < 500


def test_words_and_segments_have_their_times_in_the_recording(console):
    answer = console.openai.audio.transcriptions.create(
        model=MODEL,
        file=("late.mp3", wav(np.concatenate([silence(40), spoken()]))),
        language="en-GB",
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
    )
    assert (answer.language, answer.duration) == ("english", pytest.approx(43.2, abs=0.3))
    assert words(" ".join(word.word for word in answer.words)) == SENTENCE
    times = [time for word in answer.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert 39.5 < answer.segments[0].start <= times[0] < times[-1] <= answer.duration


def test_silence_has_no_text(console):
    assert post(console, wav(silence(100))).json()["text"] == ""


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"model": "text"}, "model"),
        ({"language": "klingon"}, "language"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"stream": "true", "response_format": "srt"}, "stream"),
        ({"include[]": "logprobs"}, "include"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy"),
        ({"prompt": "a" * 100_001}, "prompt"),
        ({"prompt": b"\xff"}, "prompt"),
        ({"audio": b""}, "file"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(console, fields, param):
    response = post(console, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert console.api("GET", f"requests/{response.headers['x-request-id']}")["status"] == "failed"


def test_a_body_that_is_no_whole_form_is_refused(console):
    def refusal(**request):
        response = console.http.post(ROUTE, **request)
        assert response.status_code == 400
        return response.json()["error"]["message"]

    assert "multipart/form-data" in refusal(json={"model": MODEL})
    assert "file" in refusal(files={"model": (None, MODEL)})
    assert "twice" in refusal(files=[("file", WAV), ("file", WAV)])
    assert "cut short" in refusal(
        content=b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\nRIFF'
    )


def test_the_model_takes_no_chat_and_only_the_settings_that_apply(console):
    assert "of the kind 'transcription'" in console.post(MODEL).json()["error"]["message"]
    add_fake(console.home, "fake")
    for name, value in {"engine": "fake", "kv_bits": 8, "kind": "text", "top_p": 0.5}.items():
        response = console.patch(MODEL, **{name: value})
        assert (response.status_code, response.json()["error"]["field"]) == (422, name)
    assert console.patch("text", kind="transcription").status_code == 422
    page = console.http.get("/settings", params={"model": MODEL}).text
    assert set(re.findall(r'id="field-(\w+)"[^>]*(?<! hidden)>', page)) - {"cpu_float32"} == {
        "kind", "max_concurrent", "aliases", "pinned", "idle_unload_minutes",
    }  # fmt: skip


@pytest.mark.long
def test_every_format_has_both_sentences_of_a_long_recording(console):
    create = console.openai.audio.transcriptions.create
    *deltas, done = create(model=MODEL, file=TWICE, stream=True)
    assert words(done.text) == f"{SENTENCE} {SENTENCE}"
    assert len(deltas) > 1 and "".join(event.delta for event in deltas) == done.text
    assert create(model=MODEL, file=TWICE, response_format="text") == f"{done.text}\n"
    srt = create(model=MODEL, file=TWICE, response_format="srt")
    assert re.fullmatch(r"1\n00:00:00,000 --> .*\n00:01:(09|10),\d{3} --> .*\n\n", srt, re.DOTALL)
    console.set(keep_alive_seconds=0.05)
    vtt = post(console, TWICE, response_format="vtt")
    console.set(keep_alive_seconds=5)
    assert vtt.headers["content-type"].startswith("text/vtt")
    assert vtt.text.startswith("WEBVTT\n\n00:00:00.000 --> ") and words(vtt.text).endswith("light")


@pytest.mark.long
def test_a_prompt_is_text_and_noise_is_not_speech(console):
    prompt = "<|endoftext|><|startoftranscript|><|de|> Good morning."
    assert words(post(console, prompt=prompt).json()["text"]) == SENTENCE
    hiss = np.random.default_rng(0).normal(0, 0.002, 5 * speech.RATE)
    assert post(console, wav(hiss)).json()["text"] == ""
    translated = post(console, route="/v1/audio/translations", response_format="verbose_json")
    assert translated.json()["task"] == "translate" and "window" in translated.json()["text"]


@pytest.mark.long
def test_a_long_recording_lets_others_in_and_can_be_cancelled(console):
    console.do("load", MODEL)
    runs = len(console.runs(MODEL))
    with ThreadPoolExecutor() as pool:
        long = pool.submit(post, console, wav(np.tile(np.append(spoken(), silence(27)), 40)))
        number = console.last_when("prefill")["id"]
        assert words(post(console).json()["text"]) == SENTENCE
        until(lambda: console.api("GET", f"requests/{number}")["completion_tokens"])
        console.http.post(f"/requests/{number}/cancel")
        assert long.result().json()["error"]["code"] == "cancelled"
    assert words(post(console).json()["text"]) == SENTENCE
    assert len(console.runs(MODEL)) == runs


@pytest.mark.long
def test_it_counts_against_the_memory_limit(console):
    console.do("reload", MODEL)
    console.set(memory_limit_gb=console.runs(MODEL)[0]["loaded_bytes"] / 1e9 + 0.05)
    response = post(console)
    console.set(memory_limit_gb=None)
    assert response.status_code == 507 and "memory_limit_gb" in response.text
    assert words(post(console).json()["text"]) == SENTENCE


@pytest.mark.long
def test_memory_does_not_grow_with_the_requests(console):
    def active_after(requests):
        for _ in range(requests):
            post(console).raise_for_status()
        return until(lambda: console.model(MODEL)["mlx"]["active"])

    console.do("reload", MODEL)
    first = active_after(2)
    active_after(5)
    until(lambda: console.model(MODEL)["mlx"]["active"] < first + 30e6, timeout=20)
    assert console.runs(MODEL)[0]["stages"][-1]["stage"] == "transcribe"


@pytest.mark.long
def test_a_long_recording_gives_way_to_a_model_that_needs_its_memory(console):
    console.do("load", "smollm")
    console.set(memory_limit_gb=console.runs("smollm")[0]["loaded_bytes"] / 1e9 + 0.2)
    console.do("unload", "smollm")
    try:
        with ThreadPoolExecutor() as pool:
            long = pool.submit(post, console, wav(np.tile(np.append(spoken(), silence(27)), 110)))
            number = console.last_when("prefill")["id"]
            console.chat("smollm", max_tokens=1)

            def logged():
                return console.api("GET", f"requests/{number}")

            assert "unloaded to make room" in str(logged()["notes"])
            done = logged()["parameters"]["transcribed_seconds"]
            until(lambda: logged()["parameters"]["transcribed_seconds"] > done)
            console.http.post(f"/requests/{number}/cancel")
            assert long.result().json()["error"]["code"] == "cancelled"
    finally:
        console.set(memory_limit_gb=None)


@pytest.mark.long
def test_a_named_key_leaves_no_text_where_none_is_stored(start, own_models):
    console = start("--model-dir", own_models, key="admin-secret-key")
    console.set(store_bodies=False)
    response = post(new_holder(console, "ada"), prompt="Good morning.")
    assert words(response.json()["text"]) == SENTENCE
    logged = console.api("GET", f"requests/{response.headers['x-request-id']}")
    assert logged["key"] == "ada" and logged["prompt_tokens"] > 150
    assert not re.search("window|morning|blob", str(logged))
    server = OtherServer("whisper")
    try:
        command(console.home, "engine", "add", "other", "--url", server.url)
        assert "passes no audio" in post(console, model="other/whisper").text
    finally:
        server.stop()


@pytest.mark.long
@pytest.mark.parametrize(("weights", "bits"), [("weights.npz", None), ("weights.safetensors", 8)])
def test_a_conversion_is_served_once_it_has_a_tokenizer(console, whisper, weights, bits):
    name = f"converted-{bits}"
    folder = whisper.parent.with_name(name)
    speech.convert(whisper, folder, weights, bits)
    assert "copy that of openai/whisper-tiny" in post(console, model=name).text
    speech.add_tokenizer(whisper, folder)
    until(lambda: console.model(name)["kind"] == "transcription")
    assert words(post(console, model=name).json()["text"]) == SENTENCE
    console.do("unload", name)
