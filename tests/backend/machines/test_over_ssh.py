"""A real sshd on a second host, in network namespaces that the test makes. Run with `-m network`."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from mlx_console.backend.home import PROJECT
from support.hosts import Network, can_make_namespaces
from support.running import Running, command, gone, processes_of, text_of, until

pytestmark = pytest.mark.network


@pytest.fixture
def network(tmp_path):
    if not can_make_namespaces():
        pytest.fail("it needs Linux, root, iproute2 and OpenSSH's client and server")
    with Network(tmp_path) as network, network.inside():
        yield network


def copy_job(console):
    jobs = console.api("GET", "jobs")["jobs"]
    return next((job for job in jobs if job["step"].startswith("Copying")), None)


def bytes_received(network):
    command = ["ip", "-n", network.there, "-json", "-stats", "link", "show", "office"]
    return json.loads(subprocess.check_output(command))[0]["stats64"]["rx"]["bytes"]


def error_after_cut(console, network, *links):
    with console.stream("large", temperature=0) as events:
        next(event for event in events if event["choices"][0]["delta"].get("content"))
        network.set_links("down", *links)
        return list(events)[-1]["error"]["message"]


def test_add_copy_serve_cut_recover_unload(network, tmp_path):
    home, models = tmp_path / "home", tmp_path / "models"
    building = [sys.executable, "-m", "support.splittable", models, "large"]
    subprocess.run(building, cwd=PROJECT / "tests", check=True)
    size = (models / "large/model.safetensors").stat().st_size

    def add(address, status):
        words = ["machine", "add", "studio", "--ssh", "studio", "--address", address]
        return command(home, *words, env=network.env, status=status)

    assert "check its host key" in add(network.CABLE[1], 2).stderr
    network.trust_host()
    assert "ssh-copy-id studio" in add(network.CABLE[1], 2).stderr
    network.authorize_user()
    assert "is not one of its addresses" in add(network.CABLE[0], 2).stderr
    network.set_links("down", "cable")
    assert "does not answer" in add(network.CABLE[1], 2).stderr
    network.set_links("up", "cable")
    add(network.CABLE[1], 0)

    console = Running(home, "--model-dir", models, env=network.env)
    try:
        alone = text_of(console.chat("large", temperature=0))
        console.do("unload", "large")
        console.set("large", machines=["studio"])

        # The copy is cut short, and goes on from there.
        console.operate("load", "large", wait=False)
        until(lambda: (job := copy_job(console)) and job["fraction"] > 0.4, pause=0.005)
        network.set_links("down", "office")
        until(lambda: console.model("large")["state"] == "failed")
        assert "machine studio" in console.model("large")["error"]
        network.set_links("up", "office")
        before = bytes_received(network)
        console.do("load", "large")
        assert 0 < bytes_received(network) - before < 0.7 * size

        assert text_of(console.chat("large", temperature=0)) == alone
        here, there = console.model("large")["ranks"]
        assert there["machine"] == "studio" and there["pid"] in network.processes_there()
        assert there["memory_bytes"] == pytest.approx(here["memory_bytes"], rel=0.2)
        listening = ["ip", "netns", "exec", network.there, "ss", "-Hltn"]
        addresses = [
            line.split()[3] for line in subprocess.check_output(listening, text=True).splitlines()
        ]
        assert sorted(one.partition(":")[0] for one in addresses) == [
            network.OFFICE[1],
            network.CABLE[1],
        ]

        # First the ranks' link alone, while ssh still works. Then both.
        for links in (["cable"], ["cable", "office"]):
            pids = [rank["pid"] for rank in console.model("large")["ranks"]]
            assert "because of the machine studio" in error_after_cut(console, network, *links)
            until(lambda: all(map(gone, pids)) and not network.processes_there(), 30)  # noqa: B023
            refused = console.post("large")
            assert refused.status_code == 503 and "machine studio" in refused.text
            network.set_links("up", *links)
            until(lambda: console.post("large").status_code == 200, pause=0.5)
            assert text_of(console.chat("large", temperature=0)) == alone

        children = psutil.Process(console.process.pid).children()
        os.kill(next(child.pid for child in children if child.name() == "ssh"), signal.SIGKILL)
        until(lambda: not network.processes_there(), 10)
        assert "studio: its ssh connection has ended" in until(
            lambda: console.model("large")["error"]
        )

        console.do("load", "large")
        console.do("unload", "large")
        assert network.processes_there() == []
        assert psutil.Process(console.process.pid).children() == []

        console.do("load", "large")
        console.process.kill()
        until(lambda: not network.processes_there() and not processes_of(home), 20)
    finally:
        console.stop()
