"""One contender on one row, in a process of its own. It imports little, since start-up is measured."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from typing import Any


def load(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(f"benchmarks.{module}"), attribute)


async def main(measure: str, contender: str, parameters: dict[str, Any], profiler: str | None) -> None:
    probe = load(profiler)() if profiler else nullcontext()
    samples = await load(measure)(load(contender), probe, **parameters)
    print(json.dumps({"samples": samples, "profile": str(probe) if profiler else ""}), flush=True)
    os._exit(0)  # Some rows leave runs waiting, and tearing down is not measured.


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
