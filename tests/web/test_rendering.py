"""The live stream of a page. In one process, since a socket's buffers would hide a stuck tab."""

import asyncio

import httpx

from mlx_console.backend.console import Console
from mlx_console.backend.home import Home
from mlx_console.backend.workspace import Workspace
from mlx_console.web.access import Access
from mlx_console.web.app import create_app
from support.lab import add_fake
from support.running import PATIENCE, text_of, user

LIVE_LOG = {
    "type": "http",
    "method": "GET",
    "path": "/requests",
    "query_string": b"live=1",
    "headers": [(b"host", b"localhost")],
}


def test_a_tab_that_reads_nothing_holds_up_no_request(tmp_path, tiny):
    add_fake(tmp_path / "home", "fake")

    async def with_a_stuck_tab():
        console = Console(Workspace(Home(tmp_path / "home"), [tiny]))
        app = create_app(console, Access(None, "localhost", 0))
        stuck, never = asyncio.Event(), asyncio.Event()

        async def send_to_tab(event):
            if event["type"] == "http.response.body":
                stuck.set()
                await never.wait()

        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        body = {"model": "text", "messages": user("hello")}
        async with console.running(), asyncio.timeout(PATIENCE):
            await console.change_settings("", {"spare_worker": False})
            await console.change_settings("text", {"engine": "fake"})
            await client.post("/v1/chat/completions", json=body)
            tab = asyncio.create_task(app(dict(LIVE_LOG), never.wait, send_to_tab))
            await stuck.wait()
            answers = [await client.post("/v1/chat/completions", json=body) for _ in range(200)]
            logged = await client.get("/api/requests?limit=500")
            assert not tab.done(), "the requests went on only once the tab had been dropped"
            tab.cancel()
            await asyncio.wait([tab])
        assert {text_of(answer.json()) for answer in answers} == {"All is quite well."}
        assert len(logged.json()["requests"]) == 201

    asyncio.run(with_a_stuck_tab())
