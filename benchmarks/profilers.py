"""Where the cost goes. A profiler is entered round the measured part, and then printed."""

from __future__ import annotations

import cProfile
import pstats
import re
import time
import tracemalloc
from collections import Counter
from collections.abc import Mapping


def top(costs: Mapping[str, float], count: int = 20) -> str:
    total = sum(costs.values())
    return "\n".join(
        f"{cost / total:6.1%}  {re.sub(r'^.*/(site-packages|src|python3[.0-9]*)/', '', name)}"
        for name, cost in Counter(costs).most_common(count)
    )


class Functions:
    """Each function's own CPU time, in the event loop's thread. Profiling inflates small functions."""

    def __init__(self) -> None:
        self.profile = cProfile.Profile(time.thread_time_ns, 1e-9)
        self.other_threads = 0.0
        self.entries = 0

    def __enter__(self) -> None:
        self.entries += 1
        self.other_threads -= time.process_time() - time.thread_time()
        self.profile.enable()

    def __exit__(self, *_: object) -> None:
        self.profile.disable()
        self.other_threads += time.process_time() - time.thread_time()

    def __str__(self) -> str:
        costs = {
            f"{file}:{line} {name}".removeprefix("~:0 ") + f" ({calls // self.entries:,} calls)": own
            for (file, line, name), (_, calls, own, *_) in pstats.Stats(self.profile).stats.items()
        }
        return f"{top(costs)}\nOther threads: {self.other_threads / self.entries * 1e3:.1f} ms a sample"


class Allocations:
    """The lines whose objects are still alive."""

    def __enter__(self) -> None:
        tracemalloc.start()

    def __exit__(self, *_: object) -> None:
        self.snapshot = tracemalloc.take_snapshot()

    def __str__(self) -> str:
        return top({str(line.traceback): line.size for line in self.snapshot.statistics("lineno")})


def imports(log: str) -> str:
    """Each package's share of what `-X importtime` wrote. Ours is split by subpackage."""
    costs: Counter[str] = Counter()
    for own, package in re.findall(r"import time: +(\d+) \|.*\| +(headrace\.\w+|\w+)", log):
        costs[package] += int(own)
    return f"{top(costs)}\nAll imports: {costs.total() / 1e3:.0f} ms"
