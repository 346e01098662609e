"""/v1/rerank, on the real engine."""

import json

import psutil
import pytest

from mlx_console.backend.home import PROJECT
from support import rerankers
from support.rerankers import DOCUMENTS, QUERY
from support.running import until

REFERENCE = json.loads((PROJECT / "tests/data/rerank_scores.json").read_text())
LONG = 5


@pytest.fixture(scope="module", autouse=True)
def models(own_models):
    rerankers.write(own_models)


def rerank(console, **fields):
    body = {"model": "cross", "query": QUERY, "documents": DOCUMENTS} | fields
    return console.http.post("/v1/rerank", json=body)


@pytest.mark.parametrize(
    ("model", "fields"), [("cross", {}), ("Tiny-Reranker", {"instruction": rerankers.INSTRUCTION})]
)
def test_scores_agree_with_transformers(console, model, fields):
    assert console.model(model)["kind"] == "reranker"
    results = rerank(console, model=model, **fields).raise_for_status().json()["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True)
    in_order = [one["relevance_score"] for one in sorted(results, key=lambda one: one["index"])]
    assert in_order == pytest.approx(REFERENCE[model], abs=0.001)
    assert [one["index"] for one in results if one.get("truncated")] == [LONG]
    logged = console.last()
    assert (logged["route"], logged["status"], logged["preview"]) == ("rerank", "done", QUERY)
    assert logged["prompt_tokens"] > 512
    assert logged["notes"][0].endswith(f"with the query: 1. Their first indexes: {LONG}.")
    assert QUERY in console.http.get(f"/requests/{logged['id']}").text


def test_documents_may_be_objects_and_only_their_text_is_read(console):
    documents = [{"text": text, "image": "/no/such/file.png"} for text in DOCUMENTS[:3]]
    answer = rerank(console, documents=documents, top_n=1, return_documents=True).json()
    assert answer["model"] == "cross"
    assert [(one["index"], one["document"]) for one in answer["results"]] == [
        (1, {"text": DOCUMENTS[1]})
    ]
    assert len(rerank(console, documents=documents, top_n=50).json()["results"]) == 3


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"query": " "}, "query", "some text"),
        ({"query": "word " * 600}, "query", "no room in the model's 512"),
        ({"instruction": "Find it."}, "instruction", "takes none"),
        ({"documents": []}, "documents", "1 to 10,000 items"),
        ({"documents": ["a"] * 10_001}, "documents", "1 to 10,000 items"),
        ({"documents": ["a", 3]}, "documents[1]", "must be text"),
        ({"top_n": 0}, "top_n", "a whole number of at least 1"),
        ({"model": "minilm"}, "model", "kind 'embedding'"),
        ({"model": "text"}, "model", "kind 'text'"),
    ],
)
def test_a_bad_request_names_its_field_and_is_logged(console, fields, field, words):
    response = rerank(console, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert words in error["message"]
    assert (console.last()["status"], console.last()["error"]) == ("failed", error["message"])


def test_a_language_model_that_ranks_can_still_be_prompted_and_is_loaded_once(console):
    assert rerank(console, model="Tiny-Reranker").status_code == 200
    assert console.chat("Tiny-Reranker", max_tokens=1, logprobs=True)["choices"][0]["logprobs"]
    weights = console.runs("Tiny-Reranker")[0]["facts"]["weights"]["bytes"]
    assert console.model("Tiny-Reranker")["mlx"]["active"] < 1.5 * weights


def test_a_cross_encoder_does_nothing_else(console):
    assert "kind 'reranker'" in console.post("cross").json()["error"]["message"]
    assert console.patch("cross", kv_bits=8).status_code == 422
    assert console.patch("smollm", kind="reranker").json()["error"]["field"] == "kind"


def test_a_cancelled_ranking_frees_the_worker(console):
    """Ranking these to the end would take far longer than the client's patience."""
    body = {"model": "cross", "query": QUERY, "documents": [DOCUMENTS[LONG][:790]] * 10_000}
    console.do("load", "cross")
    worker = psutil.Process(console.model("cross")["pid"])
    idle = worker.cpu_times().user
    with console.connect_to("rerank", body):
        until(lambda: worker.cpu_times().user > idle + 0.5)
    console.last_when("cancelled")
    assert rerank(console, documents=DOCUMENTS[:2]).status_code == 200


def test_coheres_second_version_is_the_same_route(console):
    body = {"model": "cross", "query": QUERY, "documents": DOCUMENTS, "top_n": 2}
    answer = console.http.post("/v2/rerank", json=body).json()
    assert answer["id"] and console.last()["route"] == "rerank"
    assert answer["results"] == rerank(console, top_n=2).json()["results"]
    assert rerank(console, rank_fields=["title"]).json()["error"]["param"] == "rank_fields"


@pytest.mark.parametrize("model", ["cross", "Tiny-Reranker"])
def test_max_tokens_per_doc_scores_only_the_start(console, model):
    def scores(**fields):
        documents = ["a lighthouse stands by the sea", "a lighthouse has nothing to do with it"]
        results = rerank(console, model=model, documents=documents, **fields).json()["results"]
        return [result["relevance_score"] for result in results]

    assert len(set(scores(max_tokens_per_doc=2))) == 1
    assert len(set(scores(max_tokens_per_doc=4096))) == 2
