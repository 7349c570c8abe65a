"""What a server counts. A call adds to a few numbers; a scrape does the rest."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from snapreg_server.registry.core import Registry

_SECONDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)
_CLAIM_OUTCOMES = ("reuse", "granted", "busy", "missing")


class Calls:
    """The calls of one method."""

    def __init__(self, durations: Histogram) -> None:
        self.running = 0
        self.by_code: defaultdict[str, int] = defaultdict(int, OK=0)
        self._durations = durations

    def add(self, code: str, seconds: float) -> None:
        self.by_code[code] += 1
        self._durations.observe(seconds)


class Metrics:
    """Written on the registry's loop, and scraped from another thread."""

    def __init__(self, registry: Registry) -> None:
        self.calls: dict[str, Calls] = {}
        self._registry = registry
        self._collectors = CollectorRegistry()
        self._collectors.register(self)
        ProcessCollector(registry=self._collectors)
        self._durations = Histogram(
            "snapreg_call_seconds",
            "Time from a request's arrival to its answer.",
            ["method"],
            registry=self._collectors,
            buckets=_SECONDS,
        )

    def count(self, method: str) -> Calls:
        return self.calls.setdefault(method, Calls(self._durations.labels(method)))

    def scrape(self) -> bytes:
        return generate_latest(self._collectors)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_calls()
        claims = self._registry.claims
        yield _counters("lookups", "Graph hashes looked up.", "result", self._registry.lookups)
        outcomes = {outcome: claims[outcome] for outcome in _CLAIM_OUTCOMES}
        yield _counters("claims", "Claims answered.", "outcome", outcomes)
        yield CounterMetricFamily(
            "snapreg_takeovers", "Claims taken from a lapsed or stalled writer.", claims["takeover"]
        )
        waiters = sum(self._registry.signals.waiters().values())
        streams = self._registry.presence.streams
        yield GaugeMetricFamily("snapreg_waiters", "Claims waiting for a writer.", waiters)
        yield GaugeMetricFamily("snapreg_streams", "Open Exchange streams.", streams)
        yield GaugeMetricFamily("snapreg_watchers", "Open watches.", self.calls["Watch"].running)
        yield GaugeMetricFamily(
            "snapreg_database_up", "Whether the database takes writes.", self._registry.healthy
        )

    def _of_calls(self) -> Iterator[Metric]:
        counts = CounterMetricFamily("snapreg_calls", "Calls ended.", labels=["method", "code"])
        running = GaugeMetricFamily("snapreg_calls_running", "Calls in hand.", labels=["method"])
        for method, calls in self.calls.items():
            for code, count in calls.by_code.copy().items():
                counts.add_metric([method, code], count)
            running.add_metric([method], calls.running)
        yield from (counts, running)


def _counters(name: str, meaning: str, label: str, counts: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"snapreg_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
