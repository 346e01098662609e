"""The loop detector, on replies that it was not tuned on."""

import json
from pathlib import Path

from mlx_console.backend.watch.reply_watch import inspect_text

from .harness import row

REPLIES = Path(__file__).parent.parent / "tests/data/held_out.jsonl"


def held_out(bench):
    replies = [json.loads(line) for line in REPLIES.open()]
    for label, measure, target in (
        ("loop", "loops that are flagged", {"least": 95}),
        ("clean", "other replies that are flagged", {"most": 1}),
    ):
        flagged = [
            bool(inspect_text(reply["text"])) for reply in replies if reply["label"] == label
        ]
        figures = f"{sum(flagged)} of {len(flagged)}"
        yield row(measure, 100 * sum(flagged) / len(flagged), "%", figures, **target)
