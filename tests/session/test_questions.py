"""Questions that wait in a stored session, for any process to answer."""

import asyncio
import subprocess
import sys

import pytest

from headrace import (
    Agent,
    AgentClient,
    AgentOptions,
    Client,
    Redact,
    RunContext,
    Tool,
    ToolError,
    UserError,
    query,
)
from headrace.capabilities import PermissionResultAllow, PermissionResultDeny
from headrace.exceptions import NotWaiting, RunCancelled
from headrace.tools.ask_user import ask_while_running
from tests.session.grammar import assert_legal
from tests.session.support import asked, data, prompts_in, results_in, watched
from tests.support import STALL, Script, call, until

pytestmark = pytest.mark.usefixtures("no_leaks")
LOCATE = Tool(name="locate", description="Where the user is.")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def options(paid):
    async def pay(amount: int) -> str:
        paid.append(amount)
        return "Paid."

    tools = [Tool(pay, requires_approval=True), LOCATE, "AskUser"]
    return {"tools": tools, "builtin_tools": False, "wait_for_answers": True}


@pytest.fixture
async def client(options):
    async with Client(**options) as client:
        yield client


async def left_waiting(client, model, count=1, **options):
    async with await client.create_session(model=model, **options) as session:
        await session.send("go")
        return session.session_id, await asked(session, count)


async def gone_on(client, id, model, **options):
    async with await client.resume_session(id, model=model, continue_pending_work=True, **options) as session:
        return await session.wait()


async def test_three_kinds_of_question_are_listed_and_answered_by_another_process(client, paid):
    asking = [call("pay", amount=5), call("locate"), call("AskUser", question="Which?", choices=["A", "B"])]
    id, _ = await left_waiting(client, model := Script(asking, "Done."), 2)
    info = await client.get_session_metadata(id)
    assert (info.status, await client.store.is_claimed(id)) == ("waiting", False)
    program = """if True:
        import asyncio, headrace
        async def main():
            async with headrace.Client() as client:
                for each in await client.list_questions():
                    given = {"approval": True, "external": {"city": "Cork"}}[each.kind]
                    await client.answer(each.session_id, each.request_id, given, by="staff-1")
        asyncio.run(main())"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert paid == []
    session = await client.resume_session(id, model=model, continue_pending_work=True)
    async for event in session:  # Only its event says that the question is stored.
        if event.type.value == "user_input.requested":
            break
    (question,) = await client.list_questions(id)
    assert (question.kind, question.event.data.choices) == ("question", ["A", "B"])
    with pytest.raises(UserError, match="must be a string"):
        await client.answer(id, question.request_id, True)
    await client.answer(id, question.request_id, "B")
    assert (await session.wait()).data.content == "Done."
    assert [content for _, content in results_in(model.requests[1])] == ["Paid.", {"city": "Cork"}, "B"]
    stored = await client.stored_events(id)
    assert (paid, [each.answered_by for each in data(stored, "permission.completed")]) == ([5], ["staff-1"])
    assert_legal(stored)


async def test_an_answer_reaches_the_process_that_has_the_session_open(client, paid):
    session = await client.create_session(model=Script(call("pay", amount=5), "Done."))
    await session.send("go")
    (request,) = await asked(session)
    program = "import asyncio, headrace, sys; asyncio.run(headrace.Client().answer(*sys.argv[1:], True))"
    other = await asyncio.create_subprocess_exec(sys.executable, "-c", program, session.session_id, request)
    assert (await other.wait(), (await session.wait()).data.content, paid) == (0, "Done.", [5])


@pytest.mark.parametrize(
    ("answer", "amounts", "result"),
    [
        (False, [], ("denied", "The user denied this call.")),
        (PermissionResultDeny("Too much."), [], ("denied", "Too much.")),
        (PermissionResultAllow({"amount": 1}), [1], ("success", "Paid.")),
    ],
)
async def test_the_first_answer_stands_and_one_that_does_not_fit_is_refused(
    client, paid, answer, amounts, result
):
    id, (request,) = await left_waiting(client, model := Script(call("pay", amount=5), "Done."))
    with pytest.raises(UserError, match="a yes or a no"):
        await client.answer(id, request, "yes")
    await client.answer(id, request, answer)
    with pytest.raises(NotWaiting):
        await client.answer(id, request, True)
    await gone_on(client, id, model)
    assert (paid, results_in(model.requests[1])) == (amounts, [result])


async def test_an_approval_for_the_session_covers_waiting_and_later_calls_after_a_restart(client, paid):
    model = Script([call("pay", "a", amount=1), call("pay", "b", amount=2)], call("pay", amount=3), "Done.")
    id, (first, _) = await left_waiting(client, model, 2)
    await client.answer(id, first, PermissionResultAllow(for_session=True))
    assert await client.list_questions() == []
    assert ((await gone_on(client, id, model)).data.content, paid) == ("Done.", [1, 2, 3])


async def test_a_deny_rule_that_came_later_beats_a_stored_approval(client, paid):
    id, (request,) = await left_waiting(client, model := Script(call("pay", amount=5), "Done."))
    await client.answer(id, request, True)
    await gone_on(client, id, model, disallowed_tools=["pay"])
    assert (paid, results_in(model.requests[1])[0][0]) == ([], "denied")


async def test_resuming_without_continuing_gives_the_question_up(client, paid):
    id, (request,) = await left_waiting(client, model := Script(call("pay", amount=5), "Fine."))
    session = await client.resume_session(id, model=model)
    with pytest.raises(NotWaiting):
        await session.answer(request, True)
    await session.send_and_wait("Something else")
    assert ("no effects" in results_in(model.requests[1])[0][1], paid) == (True, [])
    assert_legal(await client.stored_events(id))


async def test_a_sub_agents_question_survives(client, options, paid):
    child = Agent(Script(call("pay", amount=5), "Paid it."), name="helper", tools=options["tools"][:1])
    model = Script(call("helper", prompt="pay"), "Done.")
    id, (request,) = await left_waiting(client, model, tools=[child])
    await client.answer(id, request, True)
    await gone_on(client, id, model, tools=[child])
    assert (paid, results_in(model.requests[1])) == ([5], [("success", "Paid it.")])
    stored = await client.stored_events(id)
    assert [len(data(stored, f"subagent.{kind}")) for kind in ("started", "completed", "failed")] == [1, 1, 0]


async def test_a_tool_without_a_function_waits_for_the_program():
    async def run_it(event):
        if event.type.value == "external_tool.requested":
            await session.answer(event.data.request_id, ToolError("No signal."))

    async with Client(tools=[LOCATE], builtin_tools=False) as client:
        session = await client.create_session(model=(model := Script(call("locate"), "Oh.")), on_event=run_it)
        await session.send_and_wait("go")
    assert results_in(model.requests[1]) == [("failed", "No signal.")]


async def test_ask_user_is_offered_only_if_someone_can_answer():
    def reply(request, invocation):
        return {"answer": request["choices"][1], "wasFreeform": False}

    async with Client() as client:
        _, unattended = await watched(client, Script("a"))
        model = Script(call("AskUser", question="Which?", choices=["A", "B"]), "Done.")
        session, events = await watched(client, model, on_user_input_request=reply)
        await session.send_and_wait("go")
    offered = [data(each, "session.tools_updated")[0].tools for each in (unattended, events)]
    assert ["AskUser" in tools for tools in offered] == [False, True]
    assert (results_in(model.requests[1]), len(data(events, "user_input.completed"))) == (
        [("success", "B")],
        1,
    )


async def test_a_running_tool_can_ask_twice_and_is_not_run_again_after_a_restart(client):
    async def book(ctx: RunContext) -> str:
        return " ".join([await ask_while_running(ctx, "Day?"), await ask_while_running(ctx, "Hour?")])

    model = Script(call("book"), "Booked.", call("book"), "Oh.")
    session, events = await watched(client, model, tools=[book])
    await session.send("go")
    for count, answer in enumerate(["Monday", "noon"], 1):
        await until(lambda count=count: len(data(events, "user_input.requested")) == count)
        await session.answer(data(events, "user_input.requested")[-1].request_id, answer)
    await session.wait()
    assert results_in(model.requests[1]) == [("success", "Monday noon")]
    await session.send("again")
    await asked(session)
    await session.suspend()
    await gone_on(client, session.session_id, model, tools=[book])
    assert (results_in(model.requests[3])[-1][0], await client.list_questions()) == ("interrupted", [])


async def test_a_suspended_reply_is_asked_for_again_and_the_queue_is_kept(client):
    session, _ = await watched(client, model := Script(["Hal", STALL], "Whole.", "Second."))
    waiting = asyncio.create_task(session.send_and_wait("a"))
    await model.stalled.wait()
    await session.send("b")
    await session.suspend()
    with pytest.raises(RunCancelled, match="to be continued"):
        await waiting
    assert (await gone_on(client, session.session_id, model)).data.content == "Second."
    assert [prompts_in(request) for request in model.requests] == [["a"], ["a"], ["a", "b"]]
    assert_legal(stored := await client.stored_events(session.session_id))
    assert len(data(stored, "assistant.message_retracted")) == 1


@pytest.mark.parametrize(("idempotent", "runs"), [(False, 1), (True, 2)])
async def test_only_an_idempotent_tool_is_started_again(client, idempotent, runs):
    async def slow() -> str:
        started.append(1)
        return "done" if len(started) > 1 else await asyncio.Future()

    started, tools = [], [Tool(slow, idempotent=idempotent)]
    session = await client.create_session(model=(model := Script(call("slow"), "Done.")), tools=tools)
    await session.send("go")
    await until(lambda: started)
    await session.suspend()
    await gone_on(client, session.session_id, model, tools=tools)
    outcome = "success" if idempotent else "interrupted"
    assert (len(started), results_in(model.requests[1])[0][0]) == (runs, outcome)


async def test_a_prompt_is_given_up_after_three_takeovers(client):
    session = await client.create_session(model=(model := Script(*[[STALL]] * 4, "Next.")))
    await session.send("go")
    await session.send("next")
    for count in range(1, 5):
        await until(lambda count=count: len(model.requests) == count)
        await session.suspend()
        session = await client.resume_session(session.session_id, model=model, continue_pending_work=True)
    assert (await session.wait()).data.content == "Next."
    assert_legal(stored := await client.stored_events(session.session_id))
    assert ["3 takeovers" in error.message for error in data(stored, "session.error")] == [True]


async def test_query_pauses_and_a_later_one_goes_on(client, options, paid):
    async def ask(prompt=None, **more):
        return [each async for each in query(prompt=prompt, options=AgentOptions(model, **options, **more))]

    model = Script(call("pay", amount=5), "Done.")
    *_, question, result = await ask("go")
    assert (question.subtype, question.data["kind"], result.subtype) == ("question", "approval", "paused")
    await client.answer(result.session_id, question.data["request_id"], True)
    assert ((await ask(resume=result.session_id, continue_pending_work=True))[-1].result, paid) == (
        "Done.",
        [5],
    )
    assert (
        "no pending work" in (await ask(resume=result.session_id, continue_pending_work=True))[-1].errors[0]
    )


async def test_an_agent_client_answers_its_questions(options, paid):
    async with AgentClient(AgentOptions(Script(call("pay", amount=5), "Done."), **options)) as client:
        await client.query("go")
        async for message in client.receive_response():
            if getattr(message, "subtype", None) == "question":
                await client.answer(message.data["request_id"], True)
    assert (message.result, paid) == ("Done.", [5])


async def test_orderly_hand_overs_of_a_run_that_gets_on_are_not_counted(client):
    model = Script(*[reply for _ in range(6) for reply in (call("look"), [STALL])], "Done.")
    options = {"model": model, "tools": [Tool(lambda: "seen", name="look")]}
    session = await client.create_session(**options)
    await session.send("go")
    for count in range(2, 13, 2):
        await until(lambda count=count: len(model.requests) == count)
        await session.suspend()
        session = await client.resume_session(session.session_id, continue_pending_work=True, **options)
    assert (await session.wait()).data.content == "Done."


async def test_an_answer_that_came_beside_a_waiting_call_is_given_after_a_restart(client):
    model = Script([call("pay", amount=5), call("final_result", response=4)])
    id, (request,) = await left_waiting(client, model, output_type=int)
    await client.answer(id, request, True)
    assert "4" in (await gone_on(client, id, model, output_type=int)).data.content


async def test_the_client_is_not_given_a_call_with_redacted_arguments(client):
    model = Script(call("locate", card="4111"), "Oh.")
    session, events = await watched(client, model, capabilities=[Redact(secrets=["4111"])])
    await session.send_and_wait("go")
    assert (results_in(model.requests[1])[0][0], data(events, "external_tool.requested")) == ("failed", [])
