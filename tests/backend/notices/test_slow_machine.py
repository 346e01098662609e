"""A slow machine is told from a regression. The log is made up, since a test cannot rest on the clock."""

import itertools
import shutil
import time
from types import SimpleNamespace

import pytest

from mlx_console.backend.notices import notices as notices_module
from mlx_console.backend.notices.notices import Notices
from mlx_console.backend.notices.traffic import COMPUTING_ROUTES
from mlx_console.backend.settings.saved import DEFAULTS
from mlx_console.backend.store.database import Database
from mlx_console.backend.store.tables import Request, Run

QUIET = {"cores": 2, "worker_cores": 1.8, "other_cores": 0.02, "probe_seconds": 5e-5}
BUSY = QUIET | {"worker_cores": 0.8, "other_cores": 1.2}
MAC = QUIET | {"cores": 10, "worker_cores": 0.5, "thermal_state": 0, "low_power": False}
HARMLESS = "Concurrent requests changed from 16 to 15"


class Log:
    """One model's runs and requests, and the notices that they give."""

    def __init__(self, database):
        self._database = database
        self._ids = itertools.count(1)
        self._now = time.time() - 600
        self._saved = DEFAULTS
        settings = SimpleNamespace(of=lambda model: self._saved)
        self._slots = {}
        supervisor = SimpleNamespace(
            slots=self._slots, lookup_savings={}, models_with_runs=lambda: ["m"]
        )
        self.notices = Notices(SimpleNamespace(database=database, settings=settings), supervisor)

    def load(self, server=None, **changes):
        self._saved = self._saved.changed(changes)
        self._now += 1
        self._run = Run(
            id=next(self._ids),
            model="m",
            reason="load",
            fingerprint="",
            engine="builtin",
            console="1",
            started_at=self._now,
            ready_at=self._now,
            asked=self._saved.at_load(),
            packages={"server": server} if server else {},
        )
        self._slots["m"] = SimpleNamespace(run=SimpleNamespace(row=self._run))
        with self._database.writing() as session:
            session.merge(self._run)

    def serve(self, count, machine, slower=1, prefill_slower=1):
        stages = {"prefill": 0.05 * prefill_slower, "decode": 0.1 * slower}
        with self._database.writing() as session:
            for _ in range(count):
                self._now += 0.01
                row = Request(
                    id=next(self._ids),
                    created_at=self._now,
                    model="m",
                    route=COMPUTING_ROUTES[0],
                    status="done",
                    run_id=self._run.id,
                    prompt_tokens=100,
                    completion_tokens=20,
                    total_seconds=sum(stages.values()),
                    stages=stages,
                    machine=machine,
                )
                session.add(row)
                self._now += row.total_seconds

    def said(self):
        return {notice.kind: notice.message for notice in self.notices.all()}


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    """Copying it is faster than migrating another."""
    path = tmp_path_factory.mktemp("empty") / "console.db"
    Database(path).engine.dispose()
    return path


@pytest.fixture
def log(empty_database, tmp_path):
    database = Database(shutil.copyfile(empty_database, tmp_path / "console.db"))
    log = Log(database)
    log.load(max_concurrent=16)
    yield log
    database.engine.dispose()


def machine(seen, share="50%"):
    return {"machine": f"Recent requests decoded {share} slower while {seen}."}


HALVED = {"speed": f"Decodes 50% slower since {HARMLESS}."}
# The machine before a change, the machine after it, how much longer decoding takes, and the notices.
POLICY = {
    "a neighbour": (QUIET, BUSY, 2, machine("other processes used 60% of the processor")),
    "a neighbour that costs little": (QUIET, BUSY, 1.1, {}),
    "one more on a machine that was nearly full": (
        BUSY | {"worker_cores": 0.5, "other_cores": 1.5},
        BUSY | {"worker_cores": 0.3, "other_cores": 1.7},
        2,
        machine("other processes used 85% of the processor"),
    ),
    "one neighbour among many busy cores": (
        QUIET | {"cores": 16, "worker_cores": 15.5},
        QUIET | {"cores": 16, "worker_cores": 14.8, "other_cores": 1},
        2,
        machine("other processes used 6.2% of the processor"),
    ),
    "a slower clock": (
        QUIET,
        QUIET | {"probe_seconds": 1e-4},
        2,
        machine("the processor ran at 50% of its usual speed"),
    ),
    "another program on the GPU": (
        MAC | {"others_gpu": 0.03},
        MAC | {"others_gpu": 0.5},
        2,
        machine("other processes used 50% of the GPU"),
    ),
    "heat and Low Power Mode": (
        MAC,
        MAC | {"thermal_state": 1, "low_power": True},
        4,
        machine("the machine was hot and Low Power Mode was on", "75%"),
    ),
    "a quiet machine": (QUIET, QUIET, 2, HALVED),
    "a machine that is always busy": (BUSY, BUSY, 2, HALVED),
    "a machine that has become quiet": (BUSY, QUIET, 2, HALVED),
    "our own worker computes more": (QUIET | {"worker_cores": 0.3}, QUIET, 2, HALVED),
    "a client drives the requests": (QUIET, QUIET | {"other_cores": 0.2}, 2, HALVED),
    "a neighbour with cores to spare": (MAC, MAC | {"other_cores": 1}, 2, HALVED),
    "a worker that needs no processor": (QUIET, BUSY | {"worker_cores": 0.01}, 2, HALVED),
    "no readings": (None, None, 2, HALVED),
    "an upgrade on a quiet machine": (None, QUIET, 2, HALVED),
    "an upgrade beside a neighbour": (None, BUSY, 2, {}),
    "far more than the load explains": (
        QUIET,
        BUSY,
        20,
        {
            "speed": f"Decodes at least 81% slower since {HARMLESS}, after allowing for a slower machine."
        },
    ),
}


@pytest.mark.parametrize(("before", "after", "slower", "said"), POLICY.values(), ids=POLICY)
def test_what_a_slowdown_after_a_change_is_put_down_to(log, before, after, slower, said):
    log.serve(10, before)
    log.load(max_concurrent=15)
    log.serve(10, after, slower)
    assert log.said() == said


@pytest.mark.parametrize("beside_neighbour", [10, 230])
@pytest.mark.parametrize(("slower", "said"), [(1, {}), (2, HALVED)])
def test_a_change_is_judged_once_the_neighbour_has_gone(log, beside_neighbour, slower, said):
    log.serve(20, QUIET)
    log.load(max_concurrent=15)
    log.serve(beside_neighbour, BUSY, 2 * slower)
    assert list(log.said()) == ["machine"]
    log.serve(10, QUIET, slower)
    assert log.said() == said
    log.serve(100, BUSY, 2 * slower)
    assert log.said().get("speed") == said.get("speed")


def test_a_slow_prefill_is_named_and_needs_no_change(log):
    log.serve(10, QUIET)
    log.serve(10, BUSY, prefill_slower=2)
    assert log.said() == {
        "machine": "Recent requests prefilled 50% slower while other processes used 60% of the processor."
    }


def test_a_dismissal_lasts_until_the_machine_has_been_back_to_speed(log):
    log.serve(10, QUIET)
    log.serve(10, BUSY, 2)
    [notice] = log.notices.all()
    log.notices.dismiss(notice.id)
    log.serve(2, QUIET)
    log.serve(40, BUSY | {"other_cores": 1.6}, 4)
    assert log.said() == {}
    log.serve(3, QUIET)
    log.serve(10, BUSY, 2)
    assert list(log.said()) == ["machine"]


def test_it_ends_when_nothing_has_been_read_for_a_while(log, monkeypatch):
    log.serve(10, QUIET)
    log.serve(10, BUSY, 2)
    assert list(log.said()) == ["machine"]
    monkeypatch.setattr(notices_module, "SLOW_MACHINE_SECONDS", 60)
    assert log.said() == {}


@pytest.mark.parametrize(
    ("versions", "is_change"),
    [
        (["1.0", "1.1"], True),
        (["1.0", "1.1", None], True),
        (["1.0", "1.1", "1.0"], False),
        ([None, "1.1"], False),
        (["1.0", None], False),
    ],
)
def test_a_servers_version_is_a_change_where_both_sides_know_it(log, versions, is_change):
    """The server is on another machine, so it has no readings and no figures of memory."""
    for version, slower in zip(versions, (1, 2, 2), strict=False):
        log.load(server=version)
        log.serve(10, None, slower)
    sentence = "Decodes 50% slower since the server's version changed from 1.0 to 1.1."
    assert log.said() == ({"speed": sentence} if is_change else {})
