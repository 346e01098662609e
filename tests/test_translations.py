"""Every text of the pages has its Chinese."""

import ast
import re

import pytest
from babel.messages import pofile

from mlx_console.backend.catalog import catalog
from mlx_console.backend.home import PROJECT
from mlx_console.backend.lab.measures import MEASURES
from mlx_console.backend.settings.schema import ConsoleSettings, ModelSettings
from mlx_console.backend.store.tables import STATUSES
from mlx_console.web import languages, rendering
from mlx_console.web.pages import overview, requests

# Their sentences go to a terminal, a client or a model.
NOT_FOR_PAGES = re.compile(
    r"web/(cli|access|api|app|metrics)|gateway/(protocols|images|limits|parameters)|home|reference"
    r"|worker/command"
)
FOR_SCRIPTS = re.compile(r"--home|--model-dir|\?model=|Python|The command|The program")
CHINESE_LETTER = re.compile(r"[\u4e00-\u9fff]")
PLACEHOLDER = re.compile(r"%\(\w+\)s|\{\w+\}")


def wanted():
    templates = rendering.environment(languages.ENGLISH)
    texts = set()
    for path in (PROJECT / "templates").rglob("*.html"):
        for _, _, message in templates.extract_translations(path.read_text()):
            texts.add(message if isinstance(message, str) else message[0])
    for option in (ModelSettings.options | ConsoleSettings.options).values():
        texts |= {option.group, option.label, option.help, option.unset}
    texts |= {measure.label for measure in MEASURES.values()}
    texts |= {*STATUSES, *requests.STAGES, *requests.WITHIN.values(), *overview.SPANS.values()}
    return texts | {catalog.DOWNLOADED, catalog.HUB_CACHE}


def test_nothing_is_left_in_english_and_no_placeholder_is_lost():
    with languages.CATALOGS[languages.CHINESE].open("rb") as file:
        chinese = {message.id: message.string for message in pofile.read_po(file) if message.id}
    assert sorted(text for text in wanted() if not chinese.get(text)) == []
    for english, translated in chinese.items():
        assert sorted(PLACEHOLDER.findall(english)) == sorted(PLACEHOLDER.findall(translated)), (
            english
        )


def raised_sentences():
    """What the source raises, with a 7 for each value."""
    for path in [*(PROJECT / "backend").rglob("*.py"), *(PROJECT / "web").rglob("*.py")]:
        if NOT_FOR_PAGES.search(str(path.relative_to(PROJECT))):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Raise) and getattr(node.exc, "args", None):
                message = node.exc.args[0]
                parts = message.values if isinstance(message, ast.JoinedStr) else [message]
                text = "".join(str(p.value) if isinstance(p, ast.Constant) else "7" for p in parts)
                if re.search("[a-z]{2}.*[.]$", text):
                    yield text


def test_what_the_backend_raises_has_its_chinese():
    translate = languages.translator(languages.CHINESE)
    left = [text for text in raised_sentences() if not CHINESE_LETTER.search(translate(text))]
    assert [text for text in left if not FOR_SCRIPTS.search(text)] == []


def test_a_pattern_keeps_its_slots():
    with languages.SENTENCES[languages.CHINESE].open("rb") as file:
        for message in pofile.read_po(file):
            slots = (re.findall(r"\{([a-z])[!}]", text) for text in (message.id, message.string))
            assert len({tuple(sorted(names)) for names in slots}) == 1, message.id


@pytest.mark.parametrize(
    ("english", "kept"),
    [
        (
            "Loops in 8 of 8 replies (on 1 of the 3 prompts) with kv_bits=2, only from a warm "
            "cache, and in 0 of 8 without; max_concurrent=2 brings it on too; the other three "
            "changes make no difference.",
            ["kv_bits", "max_concurrent"],
        ),
        (
            "It begins with engine v5; v4 is the last without it. Memory at peak is 1.2 GB on v8, "
            "and 910 MB on v1. It may have begun in v3, which could not be tried.",
            ["v", "v", "v", "GB", "v", "MB", "v"],
        ),
        (
            "With kv_bits=2, w8a8=on, 8 of 8 replies are bad: it is there",
            ["kv_bits", "w", "a", "on"],
        ),
        (
            "the system prompt differs at 'loop' → 'done'; 11,840 tokens recomputed.",
            ["loop", "done"],
        ),
        (
            "The new settings did not start, so the last working ones are back. "
            "The worker for org/x exited with status 1. ValueError: no",
            ["org", "x", "ValueError", "no"],
        ),
    ],
)
def test_a_composed_sentence_is_translated_and_its_values_are_not(english, kept):
    assert re.findall("[A-Za-z_]+", languages.translator(languages.CHINESE)(english)) == kept


def test_an_unknown_sentence_stays_whole():
    text = "Shapes of (1, 2) differ: with this, on that. It is 3 of them."
    assert languages.translator(languages.CHINESE)(text) == text


def test_clauses_keep_their_order():
    english = (
        "Loops in 8 of 8 replies with kv_bits=2, and in 0 of 8 without; "
        "the other three changes make no difference."
    )
    assert languages.translator(languages.CHINESE)(english) == (
        "使用 kv_bits=2 时，8 条回复中有 8 条出现循环；不使用时，8 条中有 0 条；其余三项改动没有影响。"
    )
