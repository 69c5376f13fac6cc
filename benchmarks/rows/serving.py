"""The server under load, beside Pydantic AI's own Vercel adapter."""

from __future__ import annotations

from . import Entry, Row

PEER = Entry("pydantic-ai", "contenders.serving:pydantic_ai", "peer")


def row(name: str, title: str, figure: str, entries: list[Entry], **load: int) -> Row:
    unit = {"cpu": "µs", "latency": "ms", "memory": "KiB"}[figure]
    parameters = {"figure": figure, "size": 500, "rate": 50, "runs": 1, "viewers": 1} | load
    return Row(name, title, unit, "serving:load", parameters, entries, timeout=600)


def ours(*protocols: str, goal: float | None = None) -> list[Entry]:
    return [Entry(protocol, f"contenders.serving:{protocol}", goal=goal) for protocol in protocols]


OURS = ours("vercel", "native")
COMPARED = [PEER, *ours("vercel", "native", goal=5)]
ROWS = [
    row("serve", "A delivered delta, the reply arriving at once", "cpu", COMPARED, size=20_000, rate=0),
    row("serve-50", "A delivered delta, with 50 live runs and a viewer each", "cpu", COMPARED, runs=50),
    row("serve-500", "A delivered delta, with 500 live runs and a viewer each", "cpu", COMPARED, runs=500),
    row("serve-500-latency", "Added latency (p99), with 500 live runs", "latency", OURS, runs=500, size=1000),
    row(
        "serve-500-memory",
        "Memory for each of 500 live runs and its viewer",
        "memory",
        [PEER, *OURS],
        runs=500,
    ),
    row("viewers", "A delivered delta, with 2,000 viewers of one run", "cpu", ours("native"), viewers=2000),
    row(
        "viewers-latency", "Added latency (p99), with 2,000 viewers", "latency", ours("native"), viewers=2000
    ),
    row("viewers-memory", "Memory for each of 2,000 viewers", "memory", ours("native"), viewers=2000),
]
