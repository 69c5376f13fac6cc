"""An agent in a Temporal workflow. Start a server first: `temporal server start-dev`."""

import asyncio
import os
import uuid

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from headrace import Agent
from headrace.durable.temporal import AgentPlugin, TemporalDurability


def order_status(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} left the warehouse today."


agent = Agent(name="support", tools=[order_status], capabilities=[TemporalDurability(store="sessions.db")])


@workflow.defn
class Support:
    @workflow.run
    async def run(self, question: str) -> str:
        return (await agent.run(question)).output


async def main() -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "localhost:7233"))
    async with Worker(client, task_queue="support", workflows=[Support], plugins=[AgentPlugin(agent)]):
        id = f"support-{uuid.uuid4()}"
        print(f"To read it later: headrace sessions show {id} --store sessions.db")
        print(await client.execute_workflow(Support.run, "Where is order A17?", id=id, task_queue="support"))


if __name__ == "__main__":
    asyncio.run(main())
