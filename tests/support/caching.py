"""The tiny models' text barely depends on the prompt, so answers are compared by their logprobs."""

import pytest

from .running import logprobs_of, text_of, until


def ask(console, model, prompt, **fields):
    """The answer, and how many tokens came from the cache."""
    answer = console.chat(model, prompt, logprobs=True, **fields)
    return (text_of(answer), logprobs_of(answer)), console.last()["cached_tokens"]


def same(answer, within=2e-5):
    return answer[0], pytest.approx(answer[1], abs=within)


def entries(console):
    return list(console.home.glob("cache/*/*.safetensors"))


def sealed(console):
    """The cache's files, once there are some and none is being written."""

    def settled():
        found = entries(console)
        return not list(console.home.glob("cache/*/*.partial")) and found

    return until(settled)


def reply(text="Done."):
    return [{"role": "assistant", "content": text}]
