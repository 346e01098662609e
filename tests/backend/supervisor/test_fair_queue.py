"""Who runs, waits and is refused, as tables."""

import itertools
import random
from collections import Counter

import pytest

from mlx_console.backend.supervisor.fair_queue import ADMIN, FairQueue


class Model:
    def __init__(self, named, places, queue_length=64):
        self.queue = FairQueue(lambda: set(named))
        self.places, self.queue_length = places, queue_length
        self.keys, self.refused = {}, []
        self._ids = itertools.count(1)

    def send(self, key, count=1):
        for _ in range(count):
            number = next(self._ids)
            self.keys[number] = key
            refused = self.queue.join(number, key, self.places, self.queue_length)
            if refused:
                self.refused.append(refused)
            self.start()

    def start(self):
        started = iter(lambda: self.queue.start_next(self.places), None)
        return [self.keys[number] for number in started]

    def end_oldest(self):
        self.queue.leave(next(iter(self.queue.running)))
        return self.start()

    def running(self):
        return Counter(self.queue.running.values())


@pytest.mark.parametrize(
    ("named", "places", "floods", "running"),
    [
        ("", 16, [ADMIN], {ADMIN: 16}),
        ("a", 16, "a", {"a": 15}),
        ("a", 16, [ADMIN], {ADMIN: 15}),
        ("a", 16, ["a", ADMIN], {"a": 15, ADMIN: 1}),
        ("ab", 16, ["a", "b", ADMIN], {"a": 14, "b": 1, ADMIN: 1}),
        ("abcdefgh", 16, [*"abcdef", ADMIN], {"a": 12, "b": 1, "c": 1, "d": 1, ADMIN: 1}),
        ("ab", 4, ["a", "b", ADMIN], {"a": 2, "b": 1, ADMIN: 1}),
        ("ab", 2, ["a", "b"], {"a": 1, "b": 1}),
        ("a", 1, "a", {"a": 1}),
    ],
)
def test_a_flood_leaves_a_place_for_the_others(named, places, floods, running):
    model = Model(named, places)
    for key in floods:
        model.send(key, 100)
    assert model.running() == running


def test_places_that_come_free_even_out():
    model = Model("a", 16)
    model.send("a", 100)
    model.send(ADMIN, 100)
    for _ in range(16):
        model.end_oldest()
    assert model.running() == {"a": 8, ADMIN: 8}


def test_with_one_place_the_keys_take_turns():
    model = Model("ab", 1)
    model.send("a", 10)
    model.send("b", 2)
    model.send(ADMIN)
    turns = [key for _ in range(6) for key in model.end_oldest()]
    assert turns == ["b", ADMIN, "a", "b", "a", "a"]


def test_a_full_queue_refuses_the_newest_of_the_key_that_holds_most():
    model = Model("a", 1, queue_length=4)
    model.send("a", 6)
    assert model.refused == [6]
    model.send(ADMIN, 3)
    assert model.refused == [6, 5, 4, 9]
    assert list(model.queue.waiting) == [2, 3, 7, 8]


@pytest.mark.parametrize("seed", range(20))
def test_the_limits_hold_and_everything_ends(seed):
    chance = random.Random(seed)
    places, queue_length = chance.choice([1, 2, 3, 4, 16]), chance.choice([0, 1, 5])
    model = Model("abc", places, queue_length)
    for _ in range(200):
        if chance.random() < 0.3 and model.queue.running:
            model.end_oldest()
        else:
            model.send(chance.choice([ADMIN, *"aaabc"]))
        assert len(model.queue.running) <= places
        assert len(model.queue.running) + len(model.queue.waiting) <= places + queue_length
    while model.queue.running:
        model.end_oldest()
    assert not model.queue.waiting
