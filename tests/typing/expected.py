"""What a type checker must work out, and what it must refuse. It is checked, and never run.

Both checkers must find an error on each line that is marked `# wrong`, and on no other.
"""

from dataclasses import dataclass
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from headrace import (
    Agent,
    AgentOptions,
    Client,
    DeferredToolRequests,
    FunctionToolCallEvent,
    HookResult,
    Hooks,
    McpServerConfig,
    ResultMessage,
    RunContext,
    Session,
    SessionEvent,
    SessionEventType,
    session_event_from_dict,
)
from headrace.capabilities import PostToolUseInput
from headrace.server import BearerToken, Server


@dataclass
class Shop:
    name: str


class City(BaseModel):
    name: str


class Port(BaseModel):
    depth: int


def count(words: str) -> int:
    return len(words)


async def hand_off(ticket: int) -> bytes:
    return b""


async def options() -> None:
    Agent("openai:gpt-5", instructions="Be brief.", max_turns=3, model_settings={"temperature": 0})
    Agent(max_turn=3)  # wrong
    Agent(max_turns="3")  # wrong
    Agent(model_settings={"temprature": 0})  # wrong
    Agent(permission_mode="plain")  # wrong
    AgentOptions(allowed_tool=["Read"])  # wrong
    Client(stor="memory")  # wrong
    Server(authenticate=BearerToken("t"), hooks={})  # wrong
    await Client().create_session(streaming="yes")  # wrong
    await Client().resume_session("id", on_permission_request=print)  # wrong
    await Agent().run("Hi", history=[])  # wrong
    with Agent().override(modle="test"):  # wrong
        pass


async def deps() -> None:
    agent = Agent(deps_type=Shop)

    @agent.tool
    def right(ctx: RunContext[Shop], item: str) -> str:
        return ctx.deps.name

    @agent.tool(retries=2)
    async def with_options(ctx: RunContext[Shop]) -> str:
        return ctx.deps.nmae  # wrong

    def other(ctx: RunContext[City]) -> str:
        return ""

    agent.tool(other)  # wrong
    agent.instructions(other)  # wrong
    agent.system_prompt(other)  # wrong
    await agent.run("Hi", deps=Shop("a"))
    await agent.run("Hi", deps="a")  # wrong
    await agent.run("Hi")  # wrong
    agent.run_stream("Hi")  # wrong
    await Agent(deps_type=Shop, deps=Shop("a")).run("Hi")
    await Agent(deps_type=Shop | None).run("Hi")
    await Agent().run("Hi", deps=1)
    assert_type(Agent(), Agent[Any, str])


async def outputs() -> None:
    assert_type(Agent().run_sync("Hi").output, str)
    assert_type(Agent(output_type=list[City]).run_sync("Hi").output, list[City])
    assert_type(Agent(output_type=City | Port).run_sync("Hi").output, City | Port)
    assert_type(Agent(output_type=Literal["a", "b"]).run_sync("Hi").output, Literal["a", "b"])
    assert_type(Agent(output_type=count).run_sync("Hi").output, int)
    assert_type(Agent(output_type=hand_off).run_sync("Hi").output, bytes)
    assert_type(Agent(output_type={"type": "object"}).run_sync("Hi").output, Any)
    assert_type(Agent(output_type=City, deps=1).run_sync("Hi").output, City)
    assert_type(
        Agent(output_type=str | DeferredToolRequests).run_sync("Hi").output, str | DeferredToolRequests
    )
    Agent(output_type=[City, hand_off])
    listed = Agent(output_type=[City, Port]).run_sync("Hi").output
    print(listed.depth)  # wrong
    if isinstance(listed, Port):
        assert_type(listed.depth, int)

    agent = Agent(output_type=City)
    assert_type((await agent.run("Hi", output_type=Port | None)).output, Port | None)
    async with agent.run_stream("Hi", output_type=Port) as result:
        assert_type(await result.get_output(), Port)

    def check(port: Port) -> Port:
        return port

    agent.output_validator(check)  # wrong


def handler(event: SessionEvent) -> None:
    if event.type is SessionEventType.ASSISTANT_MESSAGE:
        assert_type(event.data.content, str)
        print(event.data.delta_content)  # wrong
    elif event.type is SessionEventType.TOOL_EXECUTION_START:
        assert_type(event.data.mcp_server_name, str | None)


async def sessions(client: Client) -> None:
    session = await client.create_session(on_event=handler)
    assert_type((await session.send_and_wait("Hi")).data.content, str)
    handler(session_event_from_dict({}))
    async for event in session:
        print(event.data.content)  # wrong
        if event.type is SessionEventType.SESSION_ERROR:
            assert_type(event.data.message, str)


shop: McpServerConfig = {"command": "shop", "args": ["--quiet"]}
Agent(mcp_servers={"shop": shop, "docs": {"url": "http://localhost/mcp", "oauth": {"scopes": ["read"]}}})
Agent(mcp_servers={"shop": {"command": ["shop", "--quiet"]}})  # wrong
Agent(mcp_servers={"shop": {"cmd": "shop"}})  # wrong
Agent(mcp_servers={"shop": {"command": "shop", "args": "--quiet"}})  # wrong
Server(authenticate=BearerToken("t"), allowed_hosts="example.com")  # wrong

hooks = Hooks(session_start=lambda start: HookResult(context=start.session_id))
Hooks(session_start=lambda start: HookResult(context=start.id))  # wrong
Hooks(pre_tool_use=lambda call: HookResult(decision="deny") if call.tool_name else None)
Hooks(pre_tool_use=[lambda ctx, call: HookResult(context=ctx.user)])


def after(call: PostToolUseInput) -> None: ...


hooks.on.post_tool_use(matcher="Read")(after)
hooks.on.pre_tool_use(matcher="Read")(after)  # wrong
Hooks(stop=after)  # wrong


@hooks.on.event(FunctionToolCallEvent)
def called(ctx: RunContext[Shop], event: FunctionToolCallEvent) -> None: ...


async def attaching(session: Session, result: ResultMessage) -> None:
    await session.send("Look", attachments=[{"type": "file", "path": "a.pdf"}])
    await session.send("Look", attachments=[{"type": "file", "filename": "a.pdf"}])  # wrong
    assert_type(result.subtype == "error_max_turns", bool)
    result.subtype = "max_turns"  # wrong
