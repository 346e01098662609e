"""The pages' language, chosen by the browser's Accept-Language."""

import functools
import gettext
import io
import re
from collections.abc import Callable

from ..backend.home import PROJECT
from .sentences import Sentences

ENGLISH, CHINESE = "en", "zh-Hans"
CATALOGS = {CHINESE: PROJECT / "templates/locale/zh_Hans.po"}
SENTENCES = {CHINESE: PROJECT / "templates/locale/zh_Hans.sentences.po"}
OFFER = re.compile(r"([a-z]+)[\w-]*\s*(?:;\s*q=(\d(?:\.\d*)?))?")


def choose(accept_language: str) -> str:
    offers = [(float(weight or 1), name) for name, weight in OFFER.findall(accept_language.lower())]
    known = [offer for offer in offers if offer[0] and offer[1] in ("en", "zh")]
    return (
        CHINESE if max(known, key=lambda offer: offer[0], default=(0, ""))[1] == "zh" else ENGLISH
    )


@functools.cache
def translations(language: str) -> gettext.NullTranslations:
    """Compiled on first use, so that no binary catalog has to be kept in step."""
    if language not in CATALOGS:
        return gettext.NullTranslations()
    from babel.messages import mofile, pofile

    compiled = io.BytesIO()
    with CATALOGS[language].open("rb") as source:
        mofile.write_mo(compiled, pofile.read_po(source))
    compiled.seek(0)
    return gettext.GNUTranslations(compiled)


@functools.cache
def translator(language: str) -> Callable[[str | None], str | None]:
    if language not in SENTENCES:
        return lambda text: text
    from babel.messages import pofile

    with SENTENCES[language].open("rb") as source:
        patterns = {str(m.id): str(m.string) for m in pofile.read_po(source) if m.id}
    sentences = Sentences(patterns, translations(language).gettext)
    return lambda text: text and sentences.translate(text)
