"""Put the loop's parts together, and follow the console's commands."""

import base64
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ... import wire
from ...wire.memory import Allowance, Pause, ShedCache
from ...wire.messages import Message
from ...wire.speech import SAMPLE_BYTES, SAMPLE_RATE, Transcribe
from .. import report as reports
from ..cache.prefix_cache import PrefixCache
from ..group.ranks import Ranks
from ..memory import process
from ..memory.control import Memory
from ..memory.gauge import Gauge
from ..memory.limits import Limits
from ..memory.reclaim import Reclaimer
from .decoder import Decoder
from .intake import PROBE_ID, Intake
from .loop import Loop
from .model import Model, OnProgress
from .prefiller import Prefiller
from .running import Running
from .scheduler import Scheduler
from .vision import Vision


class Engine:
    def __init__(
        self,
        config: wire.Config,
        report: wire.Report,
        send: Callable[[wire.Event], None],
        on_progress: OnProgress = lambda progress: None,
        group: Any = None,
    ) -> None:
        """Loads the model, and sees it answer once. What is in effect goes into `report`."""
        process.return_large_blocks()
        self._send = send
        self._ranks = ranks = Ranks(group)
        self.model = model = Model(config, report, on_progress, group)
        self._limits = limits = Limits(config.cache.limits, Gauge())
        self._vision = vision = Vision(model, config, report)
        self._cache = cache = PrefixCache(config, limits, ranks, send)
        running = Running()
        reclaimer = Reclaimer(limits, cache, vision, running.live_layers)
        self._memory = memory = Memory(limits, cache, reclaimer, send)
        self._intake = intake = Intake(model, config, cache, memory, report, send)
        scheduler = Scheduler(config.settings.prefill_step_size)
        prefiller = Prefiller(model, config.settings, vision, cache, memory, ranks, report)
        self._decoder = decoder = Decoder(model, config.settings, cache, ranks, send)
        self.loop = Loop(running, intake, scheduler, prefiller, decoder, cache, memory, ranks)
        self._prove(config)
        memory.note_loaded()
        reports.describe(model.whole, model.drafter, config.settings.weight_bits, report)
        report.facts.runs_loop = True
        if config.generates:
            report.observed["speculation"] = model.speculation

    def _prove(self, config: wire.Config) -> None:
        """A model can load with settings under which every request fails."""
        request: wire.Request
        if config.generates:
            # A drafter first works on the second token.
            max_tokens = 1 if config.settings.speculation == "off" else 3
            request = wire.Generate(PROBE_ID, "", "1, 2,", max_tokens)
        elif config.kind == "embedding":
            request = wire.Embed(PROBE_ID, "", ["Hi"])
        elif config.kind == "transcription":
            # A click: silence would never reach the model. With a temperature, it is tried once.
            click = b"\x00\x40".ljust(SAMPLE_BYTES * SAMPLE_RATE, b"\0")
            request = Transcribe(PROBE_ID, "", base64.b64encode(click).decode(), temperature=0.01)
        else:
            request = wire.Rerank(PROBE_ID, "", "Hi", ["Hello"])
        events: list[wire.Event] = []
        if self._ranks.is_leader:
            self._intake.probe(request, events.append)
        self.loop.step()
        while self.loop.sequences:
            self.loop.step()
        for event in events:
            if isinstance(event, wire.Ended) and (failure := event.summary.failure):
                reason = getattr(failure, "message", failure)
                raise ValueError(
                    Message("The model loaded, but cannot answer: {reason}", reason=reason)
                )

    def follow(self, command: wire.Command) -> None:
        """On another thread than the loop's."""
        match command:
            case wire.Request():
                self._intake.receive(command)
            case wire.Cancel():
                self._intake.cancel(command.request_id)
            case wire.CacheLimits():
                self._limits.disk = command
            case Allowance():
                self._limits.allowance = command
                self._cache.lift_ram_budget()
            case ShedCache():
                self._memory.to_shed.put(command)
                self._intake.ready.put(None)
            case Pause():
                self._memory.must_pause = True
            case wire.ClearCache():
                self._intake.forbid_work_ahead()
                self._vision.clear()
                self._cache.request_clear(command.on_ssd)
                self._send(wire.CacheCleared())

    def status(self) -> wire.Status:
        """On another thread than the loop's."""
        return wire.Status(
            active=mx.get_active_memory(),
            cached=mx.get_cache_memory(),
            peak=max(mx.get_peak_memory(), self._limits.gauge.highest_arrays),
            hot_cache=self._cache.ram.nbytes if self._cache.layout else None,
            image_cache=self._vision.trim() if self._vision.splits_images else None,
            live_kv=self._memory.live_kv_bytes,
        )
