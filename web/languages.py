"""The pages' language, chosen by the browser's Accept-Language."""

import functools
import gettext
import io
import re

from ..backend.home import PROJECT

ENGLISH, CHINESE = "en", "zh-Hans"
CATALOGS = {CHINESE: PROJECT / "templates/locale/zh_Hans.po"}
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
