"""The rows of the table. Each module here lists some in `ROWS`."""

from __future__ import annotations

import pkgutil
from dataclasses import KW_ONLY, dataclass, replace
from importlib import import_module
from typing import Any, Literal

UNITS = {"µs": 1e-6, "ms": 1e-3, "KiB": 1024}
QUICK = {"size": 12, "runs": 4, "repeats": 1}


@dataclass(frozen=True)
class Entry:
    """A contender in a row."""

    name: str
    code: str
    """`module:function`, under `benchmarks`."""
    side: Literal["ours", "peer", "floor"] = "ours"
    goal: float | None = None
    """How many times cheaper than the cheapest peer it is meant to be."""
    max_growth: float | None = None
    """How many times its own figure in the row's `grows_from` it may cost."""
    slow: bool = False
    """It takes minutes, so it runs only with `--slow`."""


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    unit: str
    measure: str
    """`module:function`, under `benchmarks`. See `measures.py`."""
    parameters: dict[str, Any]
    entries: list[Entry]
    _: KW_ONLY
    headline: str | None = None
    """Its label in the chart. A row without one is not drawn."""
    grows_from: str | None = None
    """The same row at a smaller size."""
    processes: int = 1
    profiler: str | None = "profilers:Functions"
    """With None, imports are profiled."""
    timeout: int = 180

    def quick(self) -> Row:
        """At a size that only shows that it works."""
        small = {
            key: min(self.parameters[key], most) for key, most in QUICK.items() if key in self.parameters
        }
        return replace(self, parameters=self.parameters | small, processes=1)


def all_rows() -> dict[str, Row]:
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {row.name: row for module in modules for row in module.ROWS}
