"""A next turn through the console, under real templates that show a reply otherwise than it was written."""

import json
import shutil
import time

import pytest

from support import scripted
from support.caching import ask, reply, same
from support.running import prose, text_of, user

THOUGHT = "I should read the file first, and then say what is in it."
TOOL = {
    "name": "read",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
}
PATH = "some/long/path/to/the/file/that/is/to/be/read.txt"
CALL = json.dumps({"arguments": {"path": PATH}, "name": "read"}, separators=(",", ":"))
CALLING = f"<think>\n{THOUGHT}\n</think>\n\n<tool_call>{CALL}</tool_call>"
ANSWERING = (
    f"<think>\n{THOUGHT}\n</think>\n\nThe file has one line, and that line says nothing new."
)
# Nothing shows that work ahead is done, so a slow machine gets longer pauses.
PAUSES = (0.3, 1, 4, 15)


@pytest.fixture(scope="module", autouse=True)
def starts(own_models, tiny, real_templates):
    folder = shutil.copytree(tiny / "hybrid", own_models / "qwen")
    name = next(name for name in real_templates if name.startswith("qwen3_5"))
    (folder / "chat_template.jinja").write_text(real_templates[name])
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    return scripted.write(own_models / "scripted", real_templates["qwen3"], [CALLING, ANSWERING])


def computes_at_most(tokens, console, first_turn, second_turn):
    for pause in PAUSES:
        console.api("DELETE", "cache")
        answer = first_turn()
        time.sleep(pause)
        second_turn(answer)
        last = console.last()
        if last["prompt_tokens"] - last["cached_tokens"] <= tokens:
            return True
    return False


@pytest.mark.parametrize("said", [CALLING, ANSWERING], ids=["call", "answer"])
def test_only_the_new_message_is_left_to_compute(console, starts, said):
    fields = {"tools": [{"type": "function", "function": TOOL}], "max_tokens": 200}
    question = user("Read the file.")

    def first_turn():
        answer = console.chat("scripted", question, logit_bias=starts[said], **fields)
        return answer["choices"][0]["message"]

    def second_turn(message):
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "Hi."}
            for call in message.get("tool_calls") or []
        ]
        assert bool(results) == (said == CALLING)
        messages = [*question, message, *(results or user("Hi."))]
        console.chat("scripted", messages, **fields | {"max_tokens": 1})

    # Each character is a token, of the template's markers too.
    closing = "\n</tool_response>" * (said == CALLING) + "<|im_end|>\n<|im_start|>assistant\n"
    assert computes_at_most(len(f"Hi.{closing}") + 2, console, first_turn, second_turn)


@pytest.mark.long
def test_a_hybrid_answers_as_it_would_cold_and_no_usage_is_counted(console):
    question, answers = user(prose(300)), []
    console.set("qwen", thinking="off")

    def second_turn(first):
        messages = question + reply(text_of(first)) + user("Go on.")
        answers.append((messages, ask(console, "qwen", messages)[0]))

    assert computes_at_most(
        50, console, lambda: console.chat("qwen", question, max_tokens=400), second_turn
    )
    logged = console.requests(model="qwen")
    assert len(logged) == 2 * len(answers)
    usage = [day for day in console.api("GET", "usage")["days"] if day["model"] == "qwen"]
    assert sum(day["prompt_tokens"] for day in usage) == sum(r["prompt_tokens"] for r in logged)
    console.api("DELETE", "cache")
    messages, warm = answers[-1]
    assert ask(console, "qwen", messages) == (same(warm, 2e-4), 0)
