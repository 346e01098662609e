"""What a release made public is still there, and the docs say what is public today."""

import html
import json
import re
import string

import pytest

from mlx_console.backend.home import PROJECT
from release import scenario, surface
from release.make_fixture import FIXTURES
from support import catalogue, script

RELEASES = {
    path.name: json.loads((path / "public.json").read_text()) for path in FIXTURES.iterdir()
}
pytestmark = pytest.mark.long
for_each_release = pytest.mark.parametrize("released", RELEASES.values(), ids=RELEASES)
CODE = re.compile(r"`([^`]+)`")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
COMMAND = re.compile(r"mlx-console(?: [a-z]+(?=\s))*")
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
ROUTE = re.compile(r"[A-Z]+ /")


@pytest.fixture(scope="module")
def routes_and_python_names(tmp_path_factory):
    return surface.routes_and_python_names(tmp_path_factory.mktemp("empty") / "home")


@pytest.fixture(scope="module")
def played(tmp_path_factory, tiny, public):
    """A console that has been through the scenario, and the JSON that it gave."""
    console = scenario.start(tmp_path_factory.mktemp("today") / "home", tiny, public)
    try:
        documents = scenario.play(console, tiny)
        console.set("agent", rescue_loops="all")
        console.chat("agent", script.LOOP, max_tokens=60)
        documents["GET /api/requests"]["requests"].append(console.last())
        yield console, documents
    finally:
        console.stop()


@for_each_release
def test_released_commands_routes_and_settings_remain(released, routes_and_python_names):
    commands = surface.commands()
    for name, flags in released["commands"].items():
        assert set(flags) <= set(commands[name]), name
    assert set(released["routes"]) - set(routes_and_python_names[0]) == set()
    assert set(released["settings"]) - set(surface.settings()) == set()


def is_promised(name):
    """The fixtures also list members that no page names."""
    module, _, path = name.partition(":")
    owner, _, member = path.partition(".")
    return not member or member in surface.MEMBERS.get(f"{module}:{owner}", ())


@for_each_release
def test_released_python_names_take_the_same_arguments(released, routes_and_python_names):
    names = routes_and_python_names[1]
    promised = {name: one for name, one in released["python"].items() if is_promised(name)}
    assert promised.keys() - names.keys() == set()
    for name, parameters in promised.items():
        if parameters is not None:
            kept, added = names[name][: len(parameters)], names[name][len(parameters) :]
            for before, now in zip(parameters, kept, strict=True):
                assert now in (before, f"{before}?"), name
            assert all(parameter.endswith("?") for parameter in added), name


@for_each_release
def test_released_json_keys_remain(released, played):
    _, documents = played
    for source, keys in released["json"].items():
        assert set(keys) - surface.json_keys(documents[source]) == set(), source


def sections(page):
    """The text under each heading of a page of the docs, up to the next heading of any level."""
    _, *parts = HEADING.split((PROJECT / "docs" / page).read_text())
    return dict(zip(parts[::2], parts[1::2], strict=True))


def rows(text):
    """The rows of its tables, without their heads: for each cell, what it has in backticks."""
    tables = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)
    lines = [line for table in tables for line in table.splitlines()[2:]]
    return [[CODE.findall(cell) for cell in line.strip("|").split("|")] for line in lines]


def usages(text):
    """Each command in its usage blocks, with that command's flags."""
    for block in re.findall(r"```text\n(.*?)```", text, re.DOTALL):
        for usage in re.split(r"\n(?=mlx-console)", block):
            yield COMMAND.match(usage)[0], sorted(set(FLAG.findall(usage)))


def explained_flags(text):
    return {flag for first_cell, *_ in rows(text) for flag in FLAG.findall(" ".join(first_cell))}


def test_the_docs_list_each_command_once_with_its_flags():
    commands = surface.commands()
    listed = [usage for text in sections("commands.md").values() for usage in usages(text)]
    # A group, such as `mlx-console key`, is shown by its commands.
    groups = {name.rpartition(" ")[0] for name, _ in listed} - {"", "mlx-console"}
    listed += [(group, []) for group in groups]
    assert sorted(listed) == sorted(commands.items())


def test_the_docs_explain_each_flag_beside_its_command():
    page = sections("commands.md")
    common = explained_flags(page["Common flags"])
    for heading, text in page.items():
        used = {flag for _, flags in usages(text) for flag in flags}
        assert used - common == explained_flags(text) - common, heading


def test_the_docs_list_each_route_once(routes_and_python_names):
    cells = [cell for row in rows((PROJECT / "docs/api.md").read_text()) for cell in row]
    listed = [code for cell in cells for code in cell if ROUTE.match(code)]
    assert sorted(listed) == routes_and_python_names[0]


def test_the_docs_list_the_python_names(routes_and_python_names):
    table = rows(sections("public.md")["Python names"])
    documented = {f"{module}:{name}" for (module,), listed in table for name in listed}
    assert documented == routes_and_python_names[1].keys()


def test_the_docs_list_the_json_keys(played):
    _, documents = played
    described = set()
    for sources, path, always, sometimes in rows(sections("public.md")["JSON keys"]):
        described |= {*always, *sometimes}
        prefix = "".join(f"{step}." for step in path)
        for source in sources:
            paths = surface.json_keys(documents[source])
            keys = {
                one.removeprefix(prefix).partition(".")[0]
                for one in paths
                if one.startswith(prefix)
            }
            assert keys - set(sometimes) == set(always), (source, path)
    for source, document in documents.items():
        if "/v1" not in source:  # those are the protocols' own
            keys = {path.rpartition(".")[2] for path in surface.json_keys(document)}
            assert keys - described - set(surface.settings()) == set(), source


def english_phrases():
    """The pieces of our ids that no Chinese text has a reason to hold: those of two words or more."""
    translations = "\n".join(catalogue.chinese().values())
    for text in catalogue.chinese():
        for literal, *_ in string.Formatter().parse(text):
            for phrase in re.findall(r"[A-Za-z']{2,}(?: [a-z']{2,})+", literal):
                if phrase not in translations:
                    yield phrase


def test_what_is_stored_today_shows_in_chinese_after_a_restart(played):
    console, _ = played
    console.restart()
    paths = ["/", "/models", "/settings?model=text", "/requests", "/runs", "/cache", "/compare"]
    paths += ["/engines", "/trials/1", "/trials/2", "/trials/3", "/requests/99", "/nowhere"]
    paths += [
        "/tune?model=text",
        "/trials/4",
        "/conversations",
        "/conversations/3",
        "/usage",
        "/keys",
        "/machines",
    ]
    paths += [f"/requests/{request['id']}" for request in console.requests()]
    paths += [f"/runs/{run['id']}" for run in console.runs()]
    phrases = re.compile(rf"\b(?:{'|'.join(set(english_phrases()))})\b")
    for path in paths:
        shown = {}
        for language in ("en", "zh"):
            page = console.http.get(path, headers={"accept-language": language}).text
            # Prompts, replies and logs are not ours.
            ours = re.sub(r"<(pre|code)\b.*?</\1>|<[^>]*>", "\n", page, flags=re.DOTALL)
            ours = html.unescape(ours)
            for said in (script.WEATHER, script.THINK, script.STRAY, script.LOOP, "The time is"):
                ours = ours.replace(said, "")
            shown[language] = phrases.findall(ours)
        assert shown["en"] and not shown["zh"], (path, shown["zh"])
