"""A replay is the request that its client sent, and a variant gives the rest."""

import asyncio

import pytest

from mlx_console.backend.home import Home
from mlx_console.backend.lab import variants
from mlx_console.backend.lab.plans.diagnose.diagnosis import settings_of_request
from mlx_console.backend.lab.running import answers
from mlx_console.backend.lab.running.bench import TrialBench
from mlx_console.backend.lab.workloads import logged, workload
from mlx_console.backend.settings.saved import DEFAULTS
from mlx_console.backend.workspace import Workspace
from support import lab

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOL = {"name": "read", "description": "Read a file."}
ASKED = [{"role": "user", "content": "Name two colours."}]
ON_EACH_ROUTE = {
    "chat/completions": {
        "messages": ASKED,
        "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
        "chat_template_kwargs": {"enable_thinking": True},
        "max_tokens": 8,
    },
    "messages": {
        "system": "Be brief.",
        "messages": [*ASKED, {"role": "assistant", "content": "Red and"}],
        "tools": [TOOL | {"input_schema": SCHEMA}],
        "output_config": {"effort": "low"},
        "max_tokens": 8,
    },
    "responses": {
        "instructions": "Be brief.",
        "input": ASKED,
        "tools": [{"type": "function", "parameters": SCHEMA} | TOOL],
        "temperature": 1.2,
        "max_output_tokens": 8,
    },
    "completions": {"prompt": "Two colours are", "max_tokens": 8},
}


def test_a_replay_has_the_prompt_and_reply_of_its_request_on_each_route(start, tiny):
    console = start()
    for route, body in ON_EACH_ROUTE.items():
        answer = console.http.post(f"/v1/{route}", json=body | {"model": "agent"})
        assert answer.is_success, answer.text
    console.stop()
    workspace = Workspace(Home(console.home), [tiny])
    bench, items = (
        TrialBench(workspace, "agent"),
        logged.from_log(workspace.requests, [1, 2, 3, 4]),
    )

    async def replay():
        async def work(measured):
            return [await measured.ask(item) for item in items.items]

        async with bench.reserved():
            return await bench.run(DEFAULTS, work)

    for number, answer in enumerate(asyncio.run(replay()), 1):
        stored = workspace.requests.get(number)
        assert answer.error is None
        assert answer.prompt_tokens == stored.request.prompt_tokens
        assert stored.reply["answer"] in answer.text
        assert answer.completion_tokens == stored.request.completion_tokens


@pytest.mark.long
def test_a_variants_reply_settings_reach_a_logged_request(start, tiny):
    console = start()
    console.chat("text", max_tokens=12, temperature=None)
    sides = lab.variants("default", "temperature=2")
    report = lab.trial(console.home, tiny, "compare", "--request", 1, *sides, "--repeats", 1)
    assert report["variants"][1]["verdict"]["output"] == "different"
    assert report["summary"].startswith("temperature=2 ")


def test_a_request_is_diagnosed_with_the_reply_settings_that_it_had(start, tiny):
    console = start()
    console.set("text", repetition_penalty=0.3)
    console.chat("text")
    console.set("text", repetition_penalty=None, top_k=5)
    console.stop()
    then = settings_of_request(Workspace(Home(console.home), [tiny]), "text", 1)
    assert (then.repetition_penalty, then.top_k) == (0.3, None)


@pytest.mark.parametrize(
    ("sent", "saved", "limit"), [(None, 10**6, 256), (None, 5, 5), (400, 5, 400)]
)
def test_the_length_is_the_requests_or_else_the_variants(sent, saved, limit):
    item = workload.expand("item", {"prompt": "Hello.", "max_tokens": sent})[0]
    call = answers.call_of(item, DEFAULTS.changed({"max_tokens": saved}), 0, False)
    assert call.conversation.options.max_tokens == limit


@pytest.mark.parametrize("model", ["a/b", 'odd, "name" {1} \\'])
def test_a_variant_names_a_checkpoint(model):
    settings = variants.with_model(DEFAULTS.changed({"kv_bits": 4}), model)
    assert variants.parse(variants.spell(settings), None, "another") == settings


def test_a_salt_makes_a_prompt_of_token_ids_new_too():
    item = workload.Item("ids", {"prompt": [5, 6, 7]}, route="completions")
    first, second = (
        answers.call_of(item, DEFAULTS, salt=salt).conversation.prompt_ids
        for salt in ("0466c485 ", "9a01d2ee ")
    )
    assert first != second and first[-3:] == [5, 6, 7] and set(first) == {5, 6, 7}
