"""What Prometheus reads. A shift in confidence, tokens or verdicts shows that questions drift."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from branchwise.server.worker import Workers

TENTHS = [n / 10 for n in range(1, 11)]
TOKENS = [4**n for n in range(2, 9)]
SECONDS = [0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "branchwise", "registry": self.registry}
        self.refusals = Counter("refusals", "Requests refused", ["status"], **ours)
        self.searches = Counter("searches", "Searches ended", ["method", "status"], **ours)
        self.tokens = Counter("sampled_tokens", "Tokens sampled", **ours)
        self.seconds = Histogram("search_seconds", "Until the answer", buckets=SECONDS, **ours)
        self.lengths = Histogram("search_tokens", "Sampled by a search", buckets=TOKENS, **ours)
        self.confidence = Histogram(
            "confidence", "Of each answer", ["bundle"], buckets=TENTHS, **ours
        )
        self.tiers = Counter("tiers", "Escalating searches, by who answered", ["tier"], **ours)
        self.feedback = Counter("feedback", "Verdicts given", ["bundle", "verdict"], **ours)
        self.faults = Counter("faults", "Of the log, or of a promoted bundle", ["of"], **ours)
        self._running = Gauge("running", "Jobs in the batch", **ours)
        self._waiting = Gauge("waiting", "Requests in the queue", **ours)
        self._bundle = Gauge("bundle", "The bundle that is served", ["id"], **ours)

    def watch(self, workers: Workers, bundle: str | None) -> None:
        self._running.set_function(lambda: workers.running)
        self._waiting.set_function(lambda: workers.waiting)
        self._bundle.clear()
        if bundle:
            self._bundle.labels(bundle).set(1)
