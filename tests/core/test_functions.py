"""Tools and output functions as people write them, what they return, and the slips of a model."""

import array
import asyncio
import itertools
import json
import sqlite3
import sys
from collections import deque, namedtuple
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, NotRequired, Optional, TypedDict, Unpack  # noqa: F401 - an annotation in a string names it.

import msgspec
import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator
from typing_extensions import TypeAliasType

from headrace import Agent, Client, HookResult, Hooks, ModelRetry, Redact, RunContext, Tool, UserError
from headrace.capabilities import ProcessEventStream
from headrace.messages import BinaryContent, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from headrace.testing import DeltaToolCall, FunctionModel
from tests.session.support import data, parts_in, results_in, watched
from tests.support import Script, call

Context = RunContext[str]
Aliased = TypeAliasType("Aliased", RunContext[str])
IMAGE = BinaryContent(b"\x89PNG", "image/png")


async def result_of(function, /, options=None, **arguments):
    tool = Tool(function, name="it")
    await Agent(model := Script(call("it", **arguments), "Done."), tools=[tool], **options or {}).run("go")
    return parts_in(model.requests[1], ToolReturnPart)[0]


@pytest.mark.parametrize(
    "annotation",
    [
        "Context",
        Aliased,
        "Aliased",
        Context | None,
        "Optional[Context]",
        Annotated[Context, ""],
        "RunContext[Gone]",
    ],
)
async def test_a_context_is_found_however_it_is_written(annotation):
    def shop(context, item: str):
        return f"{context.deps} {item}"

    shop.__annotations__["context"] = annotation
    assert (await result_of(shop, {"deps": "Our"}, item="kettle")).content == "Our kettle"


async def test_a_context_that_is_not_first_is_named():
    def shop(item: str, ctx: Context): ...

    with pytest.raises(UserError, match="must be its first positional parameter"):
        await result_of(shop, item="a")


async def test_aliases_places_and_callable_objects():
    class Router:
        """Plans routes."""

        async def __call__(
            self,
            speed: int,
            /,
            start: Annotated[str, Field(alias="from")],
            end: str = Field("Cobh", alias="to"),
        ):
            """From one port to another.

            Args:
                start: Where from.
            """
            return f"{start} to {end} at {speed}"

    definition = Tool(Router()).definition
    assert definition.description == "Plans routes.\n\nFrom one port to another."
    assert definition.parameters_json_schema["properties"]["from"]["description"] == "Where from."
    assert (await result_of(partial(Router()), **{"from": "Cork", "speed": 5})).content == "Cork to Cobh at 5"


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    parcel: Its\n        number.\n\nReturns:\n    Grams.",
        "Parameters\n----------\nparcel : int\n    Its\n    number.\n\nReturns\n-------\nint\n    Grams.",
        ":param parcel: Its\n    number.\n:returns: Grams.",
    ],
)
def test_the_model_reads_the_whole_docstring_once(section):
    def weigh(parcel: int): ...

    weigh.__doc__ = f"Weigh a parcel.\n\n{section}\n\nNever weigh one twice."
    definition = Tool(weigh).definition
    assert definition.parameters_json_schema["properties"]["parcel"]["description"].startswith("Its")
    wanted = "Weigh a parcel.", "Grams.", "Never weigh one twice.", "number"
    assert [words in definition.description for words in wanted] == [True, True, True, False]


@pytest.mark.parametrize(("changed", "times"), [(None, [2]), ({"quantity": 3}, [2, 3])])
async def test_arguments_are_validated_once_unless_a_hook_changes_them(changed, times):
    class Order(BaseModel):
        quantity: int
        _note = field_validator("quantity")(lambda value: validated.append(value) or value)

    def place(order: Order):
        return order.quantity

    validated, hooks = [], Hooks(pre_tool_use=lambda call: HookResult(args=changed))
    assert (await result_of(place, {"capabilities": [hooks]}, quantity=2)).content == times[-1]
    assert validated == times


class Checksum(BaseModel):
    digest: bytes
    key: SecretStr = SecretStr("hunter2")


@dataclass
class Report:
    chart: object


class Point(msgspec.Struct):
    x: int


class Record:
    def __init__(self):
        self.name, self.friend, self._password = "a", self, "hunter2"


def rows():
    (database := sqlite3.connect(":memory:")).row_factory = sqlite3.Row
    return database.execute("select 'kettle' as item, x'6869' as note")


def circular():
    (items := [1]).append(items)
    return items


def failing():
    yield 1
    raise OSError("The disk is gone.")


LEFT_OUT = "[Left out: it holds itself, or is nested too deep.]"


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (rows, [{"item": "kettle", "note": "hi"}]),
        (lambda: rows().fetchone(), {"item": "kettle", "note": "hi"}),
        (lambda: array.array("i", range(2000)), [*range(2000)]),
        (lambda: (n for n in range(3)), [0, 1, 2]),
        (lambda: [deque([1]), range(1), {2}, {"a": 1}.keys()], [[1], [0], [2], ["a"]]),
        (lambda: {"out": "é".encode(), "raw": bytearray(b"\xff")}, {"out": "é", "raw": {"base64": "/w=="}}),
        (lambda: Checksum(digest=b"\xff"), {"digest": {"base64": "/w=="}, "key": "**********"}),
        (lambda: {"caf\udce9": 1, date(2027, 1, 2): Path("a")}, {"caf?": 1, "2027-01-02": "a"}),
        (lambda: [namedtuple("Row", "a")(Decimal("0.10")), Point(1)], [{"a": "0.10"}, {"x": 1}]),
        (Record, {"name": "a", "friend": LEFT_OUT}),
        (circular, [1, LEFT_OUT]),
        (failing, [1, "[The rest of this generator could not be read: OSError.]"]),
        (lambda: rows().connection.execute("select 1 id, 7 id"), [{"id": 1, "id_2": 7}]),
        (lambda: SimpleNamespace(a=array.array("i", range(2000))), {"a": [*range(2000)]}),
    ],
)
async def test_any_ordinary_result_reaches_the_model_as_data(make, expected):
    assert (await result_of(lambda: make())).content == expected


async def test_an_endless_or_very_deep_result_does_not_fail_the_run(monkeypatch):
    monkeypatch.setattr("headrace.core.results.MAX_ITEMS", 3)
    assert (await result_of(lambda: itertools.count())).content == [0, 1, 2, "[More items were left out.]"]
    assert LEFT_OUT in (await result_of(lambda: json.loads("[" * 500 + "]" * 500))).model_response_str()


@pytest.mark.external
async def test_arrays_tables_and_an_orms_rows_arrive_whole():
    numpy, pandas, sql = map(pytest.importorskip, ["numpy", "pandas", "sqlalchemy"])
    table = pandas.DataFrame(
        {"port": ["Cork", "Cork"], "day": pandas.to_datetime(["2027-01-02"] * 2), "m": [1, 2]}
    )
    with sql.create_engine("sqlite://").connect() as connection:
        found = connection.execute(sql.text("select 1 as a")).all()
    value = [numpy.arange(2000), numpy.float32(0.5), table.head(1), table.groupby("port").m.sum(), found]
    assert (await result_of(lambda: value)).content == [
        [*range(2000)],
        0.5,
        [{"port": "Cork", "day": "2027-01-02T00:00:00", "m": 1}],
        [{"port": "Cork", "m": 3}],
        [{"a": 1}],
    ]


@pytest.mark.external
async def test_no_column_date_or_record_is_lost():
    numpy, pandas, sql, orm = map(pytest.importorskip, ["numpy", "pandas", "sqlalchemy", "sqlalchemy.orm"])

    class User(orm.declarative_base()):
        __tablename__ = "users"
        id = sql.Column(sql.Integer, primary_key=True)
        password_hash = sql.Column(sql.String)

        def __repr__(self):
            return "<User>"

    def look():
        User.metadata.create_all(engine := sql.create_engine("sqlite://"))
        (database := orm.Session(engine)).add(User(id=7, password_hash="x"))
        database.commit()
        return [
            database.query(User),
            database.execute(sql.text("select 1 id, 7 id")).all(),
            pandas.DataFrame([[1, pandas.NaT]], columns=["id", "id"]),
            numpy.array([(1, "2027-01-02")], dtype=[("n", "i4"), ("day", "datetime64[D]")]),
        ]

    assert (await result_of(look)).content == [
        [{"id": 7, "password_hash": "[hidden]"}],
        [{"id": 1, "id_2": 7}],
        [{"id": 1, "id_2": None}],
        [{"n": 1, "day": "2027-01-02"}],
    ]


class Filter(BaseModel):
    customer: str | None = None


class Paging(TypedDict):
    page: int
    size: NotRequired[int]


async def test_an_object_sent_under_its_parameters_name_keeps_its_fields():
    def delete(where: Filter):
        return where.customer

    assert (await result_of(delete, where={"customer": "a"})).content == "a"


async def test_unpacked_keywords_are_parameters():
    def browse(**paging: Unpack[Paging]):
        return paging

    assert (await result_of(browse, page="2")).content == {"page": 2}
    assert (await result_of(browse, page=2, other=1)).outcome == "retried"


async def test_types_with_the_same_fields_each_get_an_output_tool():
    class Refund(BaseModel):
        order: str
        amount: int = 0

    class Cancel(BaseModel):
        order: str

    agent = Agent(Script(call("final_result_Cancel", order="A7")), output_type=[Refund, Cancel])
    assert (await agent.run("go")).output == Cancel(order="A7")
    with pytest.raises(UserError, match="two choices named 'upper'"):
        await Agent(Script(), output_type=[Text("a").upper, Text("b").upper]).run("go")


@dataclass
class Text:
    text: str

    def upper(self):
        return self.text.upper()


@pytest.mark.parametrize("value", [IMAGE, ["Sales", IMAGE], ("Sales", IMAGE), {"a": [IMAGE]}, Report(IMAGE)])
async def test_a_file_goes_as_a_file_from_any_depth(value):
    result = await result_of(lambda: value)
    assert (result.files, "PNG" in str(result.content) or "iVBO" in str(result.content)) == ((IMAGE,), False)


async def test_a_secret_in_bytes_or_rows_is_redacted():
    def look():
        return b"hunter2", rows()

    redact = Redact(secrets=["hunter2", "kettle"])
    async with Client(store="memory", tools=[look], capabilities=[redact]) as client:
        session, events = await watched(client, Script(call("look"), "Done."))
        await session.send_and_wait("go")
    assert data(events, "tool.execution_complete")[0].result.content.count("[REDACTED]") == 2


async def leave(*_: object):
    sys.exit(2)


async def leaving_tool():
    sys.exit(2)


async def leaving_in_a_task():
    await asyncio.gather(asyncio.wait_for(leave(), 5), asyncio.sleep(0))


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [Tool(leaving_in_a_task, name="it")]},
        {"instructions": leaving_in_a_task},
        {"tools": [Tool(lambda: sys.exit(2), name="it")]},
        {"tools": [Tool(leaving_tool, name="it")]},
        {"instructions": lambda: sys.exit(2)},
        {"output_validators": [lambda answer: sys.exit(2)]},
        {"capabilities": [ProcessEventStream(leave)]},
    ],
)
async def test_system_exit_fails_only_its_run(options):
    model = Script([call("it", "a"), call("it", "b")], "Done.")
    with pytest.raises(RuntimeError, match="tried to exit the program, with 2"):
        await Agent(model, **options).run("go")


def test_the_programs_own_task_can_still_exit_after_a_run():
    async def main():
        await Agent(Script("Done.")).run("go")
        await asyncio.create_task(leave())

    with pytest.raises(SystemExit):
        asyncio.run(main())


async def test_a_decimal_keeps_every_digit_that_the_model_wrote():
    def pay(amounts: list[Decimal], rate: float):
        return [repr(each) for each in (*amounts, rate)]

    written = '{"amounts": [12345678901234567.89, 0.1], "rate": 0.12345678901234567890}'
    model = Script({0: DeltaToolCall("pay", written, "a")}, "Done.")
    result = await Agent(model, tools=[pay]).run("go")
    paid = ["Decimal('12345678901234567.89')", "Decimal('0.1')", "0.12345678901234568"]
    assert result.all_messages()[2].parts[0].content == paid


async def test_only_a_decimal_is_read_from_a_numbers_digits():
    @dataclass
    class Line:
        price: Decimal | None

    def pay(lines: list[Line], fees: dict[str, Decimal], meta: dict, either: float):
        return repr([lines[0].price, fees["a"], meta["rate"], either])

    written = '{"lines": "[{\\"price\\": N}]", "fees": {"a": N}, "meta": {"rate": N}, "either": N}'
    model = Script(
        {0: DeltaToolCall("pay", written.replace("N", long := "0.33333333333333333333"), "a")}, "Done."
    )
    result = await Agent(model, tools=[pay]).run("go")
    assert result.all_messages()[2].parts[0].content == repr([Decimal(long)] * 2 + [1 / 3] * 2)


async def test_an_objects_secret_attributes_are_hidden():
    class Account:
        def __init__(self):
            self.password = self.access_key = self.token_hash = self.clientSecret = "x"
            self.secretary, self.max_tokens = "Ann", 5

    shown = (await result_of(lambda: Account())).content
    assert {name: value for name, value in shown.items() if value != "[hidden]"} == {
        "secretary": "Ann",
        "max_tokens": 5,
    }


async def test_json_in_a_string_is_read_only_where_no_string_is_wanted():
    def take(items: list[int], point: Checksum | None, note: str | list[int]):
        return [items, point.digest.decode(), note]

    result = await result_of(take, items=" [1, 2]", point='{"digest": "a"}', note="[1]")
    assert result.content == [[1, 2], "a", "[1]"]


@pytest.mark.parametrize(
    "reply",
    [
        'Here:\r\n```JSON\r\n{"response": [1.000000000000000000001]}\r\n```\r\nThat is all.',
        "Here: ```json\n[1.000000000000000000001]```",
        call("final_result", response='["1.000000000000000000001"]'),
    ],
)
async def test_a_slip_in_the_answer_costs_no_retry(reply):
    output = (await Agent(Script(reply), output_type=list[Decimal], retries=0).run("go")).output
    assert output == [Decimal("1.000000000000000000001")]


@pytest.mark.parametrize("streams", [True, False])
async def test_a_call_id_that_is_used_again_is_replaced(streams):
    def reply(messages, info):
        return ModelResponse([ToolCallPart("look", {}, "call_0") if len(messages) < 5 else TextPart("Done.")])

    model = Script(*[call("look", "call_0")] * 2, "Done.") if streams else FunctionModel(reply)
    async with Client(store="memory", tools=[Tool(lambda: "seen", name="look")]) as client:
        session, events = await watched(client, model, streaming=streams)
        await session.send_and_wait("go")
    ids = [part.tool_call_id for part in parts_in(session.all_messages(), ToolCallPart)]
    assert ([each.tool_call_id for each in data(events, "tool.execution_complete")], len(set(ids))) == (
        ids,
        2,
    )


async def hand_off(ctx: RunContext, ticket: int) -> str:
    """Give it to billing."""
    if ticket < 0:
        raise ModelRetry("No such ticket.")
    return f"{ctx.deps} has {ticket}"


def close(ticket: int) -> int:
    return ticket


@pytest.mark.parametrize(
    ("output_type", "tool", "output"),
    [
        (hand_off, "final_result", "Billing has 7"),
        (close, "final_result", 7),
        ([Checksum, hand_off, close, str], "final_result_hand_off", "Billing has 7"),
        ([hand_off, close], "final_result_close", 7),
    ],
)
async def test_an_output_function_gives_the_answer(output_type, tool, output):
    agent = Agent(Script(call(tool, ticket=7)), output_type=output_type, deps="Billing")
    assert (await agent.run("go")).output == output
    async with agent.run_stream("go") as result:
        assert [each async for each in result.stream_output()] == [output]


async def test_an_output_function_can_have_the_model_try_again():
    model = Script(call("final_result", ticket=-1), call("final_result", ticket=1))
    assert (await Agent(model, output_type=hand_off, deps="It").run("go")).output == "It has 1"
    assert results_in(model.requests[1]) == [("retried", "No such ticket.")]
    assert "Give it to billing." in model.infos[0].output_tools[0].description
