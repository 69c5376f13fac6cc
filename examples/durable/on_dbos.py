"""An agent in a DBOS workflow, on SQLite. If it is killed, the next start finishes the run."""

import asyncio

from dbos import DBOS

from headrace import Agent
from headrace.durable.dbos import DBOSDurability


def order_status(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} left the warehouse today."


agent = Agent(name="support", tools=[order_status], capabilities=[DBOSDurability(store="sessions.db")])


@DBOS.workflow()
async def support(question: str) -> str:
    print(f"To read it later: headrace sessions show {DBOS.workflow_id} --store sessions.db")
    return (await agent.run(question)).output


async def main() -> None:
    DBOS(config={"name": "support", "system_database_url": "sqlite:///dbos.sqlite", "enable_otlp": False})
    DBOS.launch()
    print(await support("Where is order A17?"))


if __name__ == "__main__":
    asyncio.run(main())
    DBOS.destroy()
