"""The Prometheus metrics. No label takes its value from a caller."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tugline._server.supervisor import Supervisor

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
# For each field of `DistModel.stats`, its metric's name and help.
_GAUGES = {
    "running": ("sequences_running", "Sequences and runs that are being computed"),
    "waiting": ("sequences_waiting", "Sequences and runs in the queue"),
    "kv_cache_tokens": ("kv_cache_tokens", "Tokens that the KV cache can hold"),
    "kv_cache_tokens_used": ("kv_cache_tokens_used", "Those that running sequences hold"),
}
_COUNTERS = {
    "batches": ("batches", "Batches that have gone through the model"),
    "computed_tokens": ("computed_tokens", "Tokens in those batches"),
    "cached_tokens": ("cached_tokens", "Tokens of prompts that the prefix cache had"),
    "preemptions": ("preemptions", "Sequences that have given up their KV cache"),
}


class Metrics:
    """Any thread may use it."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, text, labels, "tugline", registry=registry)

        def histogram(name: str, text: str, *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(
                name, text, labels, "tugline", unit="seconds", registry=registry, buckets=_SECONDS
            )

        self._requests = counter("requests", "Requests that have ended", "route", "status")
        self._durations = histogram("request_duration", "Time that a request took", "route")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts and of embedded inputs")
        self.generated_tokens = counter("generated_tokens", "New tokens")
        self.first_token = histogram("time_to_first_token", "Time from a request to a first token")
        self.between_tokens = histogram("time_between_tokens", "Time to a sequence's next token")

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._durations.labels(route).observe(seconds)

    def text(self) -> bytes:
        """Waits for the scheduler's figures."""
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._supervisor.stats()
        yield GaugeMetricFamily("tugline_ready", "Whether all ranks are up", stats is not None)
        yield CounterMetricFamily(
            "tugline_restarts", "Restarts after a lost rank", self._supervisor.restarts
        )
        for family, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, text) in fields.items():
                yield family(f"tugline_{name}", text, stats[field] if stats else 0)
