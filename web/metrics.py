"""Prometheus text at /metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from ..backend.console import Console
from ..backend.store import tables

PREFIX = "mlx_console_"
TTFT_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
TOKEN_KINDS = ("prompt", "cached", "completion")


class Metrics(Collector):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, label: str) -> Counter:
            return Counter(PREFIX + name, text, ["model", label], registry=registry)

        self._requests = counter("requests", "Requests that have ended.", "status")
        self._tokens = counter("tokens", "Tokens read, reused and written.", "kind")
        self._findings = counter("findings", "Loops and stray tags that were noticed.", "kind")
        self._ttft = Histogram(
            f"{PREFIX}ttft_seconds", "Time from arrival to the first token.", ["model"],
            registry=registry, buckets=TTFT_BUCKETS,
        )  # fmt: skip
        registry.register(self)
        console.gateway.on_end = self._count

    def _count(self, request: tables.Request) -> None:
        # A client can send any name, and each label is kept for ever.
        model = request.model if request.model in self._console.catalog.models else ""
        self._requests.labels(model, request.status).inc()
        for kind in TOKEN_KINDS:
            if request.ttft_seconds is not None or request.status == "done":
                self._tokens.labels(model, kind).inc(getattr(request, f"{kind}_tokens") or 0)
        for finding in request.findings:
            self._findings.labels(model, finding["kind"]).inc()
        if request.ttft_seconds is not None:
            self._ttft.labels(model).observe(request.ttft_seconds)

    def describe(self) -> list[GaugeMetricFamily]:
        """Or registering would collect, and so read the database."""
        return []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        console = self._console
        supervisor = console.supervisor
        yield GaugeMetricFamily(f"{PREFIX}memory_limit_bytes", "The limit.", supervisor.limit())
        yield GaugeMetricFamily(f"{PREFIX}ssd_cache_bytes", "On disk.", console.cache.usage()[0])
        by_model = {
            "model_ready": ("1 while the model serves.", lambda slot: slot.state == "ready"),
            "requests_active": ("Requests with a worker.", lambda slot: len(slot.active)),
            "requests_queued": ("Requests that wait.", lambda slot: slot.queued),
            "memory_bytes": ("As the system counts it.", lambda slot: slot.run and slot.run.memory),
        }
        for name, (text, read) in by_model.items():
            family = GaugeMetricFamily(PREFIX + name, text, labels=["model"])
            for slot in supervisor.slots.values():
                value = read(slot)  # type: ignore[no-untyped-call]
                if value is not None:
                    family.add_metric([slot.id], float(value))
            yield family
        standing = GaugeMetricFamily(
            f"{PREFIX}notices", "1 while a change has made a model worse.", labels=["model", "kind"]
        )
        for notice in console.notices.all():
            standing.add_metric([notice.model, notice.kind], 1)
        yield standing

    def respond(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")
