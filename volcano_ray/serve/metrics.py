"""A replica's figures, as Ray's Prometheus metrics."""

from collections.abc import Mapping

from ray.serve.metrics import Counter, Gauge, Histogram

from volcano_ray.core.chat import Answer
from volcano_ray.core.trace import loop_in

_SECONDS = [0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300]


class Metrics:
    def __init__(self, counters: Mapping[str, int], load: Mapping[str, int]) -> None:
        self._counters = {name: Counter(f"volcano_{name}") for name in counters}
        self._gauges = {name: Gauge(f"volcano_{name}") for name in load}
        self._reported = dict.fromkeys(counters, 0)
        self._rounds = Histogram("volcano_rounds", "Of Volcano's loop.", [1, 2, 3, 8])
        self._latency = Histogram(
            "volcano_answer_seconds", "Of online requests.", _SECONDS, ("mode",)
        )

    def update(self, counters: Mapping[str, int], load: Mapping[str, int]) -> None:
        for name, value in counters.items():
            if value > self._reported[name]:
                self._counters[name].inc(value - self._reported[name])
        self._reported = dict(counters)
        for name, value in load.items():
            self._gauges[name].set(value)

    def answered(self, answer: Answer, seconds: float) -> None:
        self._latency.observe(seconds, {"mode": answer.trace["mode"]})
        if loop := loop_in(answer.trace):
            self._rounds.observe(len(loop["rounds"]))
