"""lm-eval from PyPI, on its defaults, against a direct calculation. Run with `-m clients`.

It needs Linux. It runs with an empty environment and a scratch home, in a network namespace that
has only loopback.
"""

import json
import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

from mlx_console.backend.home import PROJECT
from support import public_models
from support.evaluation import MODEL, TASK

pytestmark = [pytest.mark.clients, pytest.mark.timeout(1800)]
OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]
VERSION = "0.4.13"
# The first choice is right. After some, the model's next token is its end token.
QUESTIONS = {
    "The capital of France is": ["Paris.", "a kind of cheese.", "Zürich, naturally."],
    "Water freezes when it gets very": ["cold", "loud", "表面"],
    "A week has seven": ["days", "wheels and a sail", "🙂"],
    "<|im_start|>user\nIs ice cold?<|im_end|>\n<|im_start|>assistant\nYes,": [
        "ice is cold.",
        "no.",
    ],
    "The keeper wrote down each ship that passed the light. " * 4 + "He worked in a": [
        "lighthouse.",
        "bakery.",
    ],
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Transformers is there for its tokenizers, which need no torch."""
    folder, uv = tmp_path_factory.mktemp("lm-eval"), find_uv_bin()
    subprocess.run([uv, "--quiet", "venv", "--python", sys.executable, folder], check=True)
    packages = [f"lm-eval[api]=={VERSION}", "transformers"]
    subprocess.run([uv, "--quiet", "pip", "install", "--python", folder, *packages], check=True)
    return folder / "bin/lm_eval"


def write_task(folder):
    folder.mkdir()
    lines = [json.dumps({"text": text, "choices": ends}) for text, ends in QUESTIONS.items()]
    (folder / "questions.jsonl").write_text("\n".join(lines))
    task = {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))


def test_the_docs_name_the_version():
    assert f"lm-eval {VERSION}" in (PROJECT / "docs/completions.md").read_text()


@pytest.mark.parametrize("batch_size", ["1", "8"])
def test_log_likelihoods_agree_with_a_direct_calculation(program, tmp_path, batch_size):
    from support.direct_logprobs import Direct

    public_models.link_model("smollm", tmp_path / "models" / MODEL)
    write_task(tmp_path / "task")
    subprocess.run(
        [*OWN_NETWORK, sys.executable, "-m", "support.evaluation", program, tmp_path, batch_size],
        env=os.environ | {"PYTHONPATH": str(PROJECT / "tests")},
        check=True,
    )
    (samples,) = (tmp_path / "out").rglob("samples_*.jsonl")
    direct = Direct(tmp_path / "models" / MODEL)
    differences = []
    for sample in map(json.loads, samples.read_text().splitlines()):
        text = sample["doc"]["text"]
        start = len(direct.tokenizer.encode(text))
        answers = zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True)
        for choice, (likelihood, is_greedy) in answers:
            ids = direct.tokenizer.encode(f"{text} {choice}")
            rows = direct.table(ids)[start - 1 : -1]
            expected = sum(row[token].item() for row, token in zip(rows, ids[start:], strict=True))
            differences.append(abs(float(likelihood) - expected))
            assert str(is_greedy) == str(rows.argmax(axis=-1).tolist() == ids[start:])
    print(f"The largest of {len(differences)} differences is {max(differences):.2g}.")
    assert len(differences) == sum(map(len, QUESTIONS.values()))
    assert max(differences) < 0.01
