"""Every text of the pages has its Chinese."""

import re

from babel.messages import pofile

from mlx_console.backend.catalog import catalog
from mlx_console.backend.home import PROJECT
from mlx_console.backend.lab.measures import MEASURES
from mlx_console.backend.settings.schema import ConsoleSettings, ModelSettings
from mlx_console.backend.store.tables import STATUSES
from mlx_console.web import languages, rendering
from mlx_console.web.pages import overview, requests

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
