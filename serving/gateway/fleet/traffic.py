"""One model's recent throughput and latency, for `/status` and the console."""

from collections import deque
from time import monotonic

from serving.gateway.api.usage import Usage

_RATE_WINDOW_SECONDS = 10
_LATENCY_WINDOW_SECONDS = 60
_MAX_LATENCY_SAMPLES = 512


class Traffic:
    def __init__(self) -> None:
        self._seconds: deque[list[int]] = deque([[0, 0, 0, 0]], maxlen=_RATE_WINDOW_SECONDS + 1)
        self._latencies: deque[tuple[float, float, float | None]] = deque(maxlen=_MAX_LATENCY_SAMPLES)

    def record(self, usage: Usage | None, seconds: float, ttft: float | None) -> None:
        now = monotonic()
        if (totals := self._seconds[-1])[0] != int(now):
            self._seconds.append(totals := [int(now), 0, 0, 0])
        totals[1] += 1
        if usage:
            totals[2] += usage.prompt
            totals[3] += usage.completion
        self._latencies.append((now, seconds, ttft))

    def summary(self) -> dict[str, float | None]:
        now = monotonic()
        recent = [totals for totals in self._seconds if totals[0] >= int(now) - _RATE_WINDOW_SECONDS]
        rates = {
            f"{name}_per_second": round(sum(totals[column] for totals in recent) / (_RATE_WINDOW_SECONDS + now % 1), 2)
            for column, name in enumerate(("requests", "prompt_tokens", "output_tokens"), 1)
        }
        latest = [each for each in self._latencies if each[0] >= now - _LATENCY_WINDOW_SECONDS]
        durations = sorted(seconds for _, seconds, _ in latest)
        ttfts = sorted(seconds for *_, seconds in latest if seconds is not None)
        return rates | {
            f"{name}_seconds_p{percent}": round(values[len(values) * percent // 100], 4) if values else None
            for name, values in (("duration", durations), ("first_token", ttfts))
            for percent in (50, 95)
        }
