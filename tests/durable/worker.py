"""`python -m tests.durable.worker ENGINE` obeys the JSON commands on its input, and notes its replies."""

import asyncio
import json
import os
import sys
from importlib import import_module

from tests.durable.scenarios import note


async def main(engine):
    async def obey(number, command, *arguments):
        try:
            answer = await getattr(engine, command)(*arguments)
        except Exception as error:
            note(number, "reply", {"error": repr(error)})
            raise
        note(number, "reply", {"value": answer})

    async with engine.serving():
        tasks = []
        while line := await asyncio.to_thread(sys.stdin.readline):
            tasks.append(asyncio.create_task(obey(*json.loads(line))))
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(import_module(f"tests.durable.on_{sys.argv[1]}")))
