"""The figures on the pages of a request and of a run, and what those say that they are."""

import re

import pytest

from mlx_console.backend.common import units
from support.other_server import OtherServer
from support.running import command

PEAK_TILE = re.compile(r'Memory at peak</span><strong>(.*?)</strong><span class="sub">(.*?)<', re.S)


def peak_shown(console, request):
    page = console.http.get(f"/requests/{request['id']}").text
    figure, meaning = PEAK_TILE.search(page).groups()
    return figure, meaning.strip()


def test_a_request_shows_its_workers_peak_once_it_has_ended(console):
    with console.stream("text") as events:
        next(events)
        unfinished = console.last()
        assert peak_shown(console, unfinished) == ("unknown", "It is known when the request ends.")
        console.chat("text")
    ended = console.last()
    figure, meaning = peak_shown(console, ended)
    assert figure == units.size(ended["peak_bytes"])
    assert "whole worker's" in meaning and "overlapping requests" in meaning


def test_a_refused_request_has_no_peak(console):
    console.post("absent")
    assert peak_shown(console, console.last()) == ("unknown", "It has not reached a worker.")


@pytest.mark.long
def test_the_peak_of_an_attached_server_is_said_to_be_the_servers(console):
    server = OtherServer("small")
    try:
        command(console.home, "engine", "add", "theirs", "--url", server.url)
        console.chat("theirs/small")
    finally:
        server.stop()
    assert "whole server's" in peak_shown(console, console.last())[1]


def test_a_run_lists_only_the_stages_that_it_had(console):
    console.chat("text")
    (run,) = console.runs("text")
    page = console.http.get(f"/runs/{run['id']}").text
    listed = re.findall(r'<th scope="row">(\w+)</th>', page)
    assert listed == [stage["stage"] for stage in run["stages"] if stage["count"]]
    assert "decode" in listed and "images" not in listed
