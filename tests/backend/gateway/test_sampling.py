"""Sampling fields mean the same on every route that generates."""

import pytest

from support.running import user

ROUTES = {
    "chat/completions": {"messages": user("hello"), "max_tokens": 12},
    "completions": {"prompt": "hello", "max_tokens": 12},
    "responses": {"input": "hello", "max_output_tokens": 12},
    "messages": {"messages": user("hello"), "max_tokens": 12},
}
EXTREMES = {
    "temperature": (1e-300, 2.5, 100),
    "top_p": (1e-300, 1),
    "top_k": (-1, 0, 1),
    "min_p": (1e-300, 1),
    "seed": (-(2**63), 2**64 - 1),
    "repetition_penalty": (1e-300, 10),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "logit_bias": ({}, {"0": -100}, {"00": 100}),
    "thinking_budget": (0, 2**31),
}

pytestmark = pytest.mark.parametrize("route", ROUTES)


def post(console, route, **fields):
    return console.http.post(f"/v1/{route}", json={"model": "text", **ROUTES[route], **fields})


def answer(console, route, **fields):
    response = post(console, route, **fields)
    assert response.status_code == 200, response.text
    return console.api("GET", f"requests/{response.headers['x-request-id']}")["reply"]["answer"]


@pytest.mark.parametrize("narrowing", [{"min_p": 1}, {"top_k": 1}, {"top_p": 1e-9}], ids=str)
def test_sampling_narrowed_to_one_token_is_greedy(console, route, narrowing):
    hot, greedy = {"temperature": 2, "seed": 1}, answer(console, route, temperature=0)
    assert answer(console, route, **hot) != greedy
    assert answer(console, route, **hot, **narrowing) == greedy


def test_an_extreme_value_is_served_or_refused_by_name(console, route):
    for name, values in EXTREMES.items():
        for value in values:
            response = post(console, route, **{"temperature": 1, name: value})
            if response.status_code != 200:
                assert (response.status_code, name in response.text) == (400, True), response.text
