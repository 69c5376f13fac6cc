import copy
import dataclasses
import json
import random
from datetime import datetime
from itertools import groupby
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model, model_validator
from typing_extensions import TypedDict

from headrace import Agent
from headrace.core.output import Output
from headrace.faces.agent.partial_json import MAX_DEPTH, PartialJson
from headrace.faces.agent.snapshots import Snapshots
from headrace.testing import DeltaToolCall, FunctionModel

NOTHING = object()


def snapshots_of(output_type, text, size=1):
    """Also checks that no snapshot repeats the last, or changes afterwards."""
    snapshots, seen, as_they_were = Snapshots(Output(output_type)), [], []
    for start in range(0, len(text), size):
        snapshots.feed(text[start : start + size])
        if (value := snapshots.latest(NOTHING)) is not NOTHING:
            assert [value] != seen[-1:]
            seen.append(value)
            as_they_were.append(copy.deepcopy(value))
    assert seen == as_they_were
    return seen


def random_value(rng, depth):
    text = "".join(rng.choices('ab"\\/\n\x01é😀 {[,:', k=rng.randint(0, 6)))
    if depth == 0 or rng.random() < 0.3:
        return rng.choice([text, text, 0, -12, 1.5e-7, 10**20, True, False, None])
    items = [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return items if rng.random() < 0.5 else {f"{text}{index}": item for index, item in enumerate(items)}


def is_start_of(part, whole):
    if type(part) is not type(whole):
        return False
    if isinstance(part, dict):
        return list(part) == list(whole)[: len(part)] and is_start_of([*part.values()], [*whole.values()])
    if isinstance(part, list) and part:
        return part[:-1] == whole[: len(part) - 1] and is_start_of(part[-1], whole[len(part) - 1])
    return whole.startswith(part) if isinstance(part, str) else part in ([], whole)


def test_the_reader_agrees_with_json_for_any_chunking():
    rng = random.Random(1)
    for _ in range(1000):
        value = {"k": random_value(rng, 4)}
        text = json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        reader = PartialJson()
        while text:
            size = rng.choice([1, 1, 2, 3, 7, 50])
            reader.feed(text[:size])
            text = text[size:]
            reader.settle()
            assert is_start_of(reader.root, value)
        assert (reader.root, reader.open) == (value, [])


def test_garbage_never_raises():
    rng = random.Random(2)
    for _ in range(1000):
        text = rng.choice("{[") + "".join(rng.choices([*'{}[]",:\\ 1au', '"a":', "true"], k=12))
        assert all(isinstance(each, dict | list) for each in snapshots_of({"type": "object"}, text, 2))


class Item(BaseModel):
    name: str
    size: int = 0


def test_strings_and_lists_grow_and_numbers_come_whole():
    assert snapshots_of(
        list[Item], '{"response": [{"name": "ab", "size": 12}, {"size": 3, "name": "c"}]}'
    ) == [
        [],
        [Item(name="")],
        [Item(name="a")],
        [Item(name="ab")],
        [Item(name="ab", size=12)],
        [Item(name="ab", size=12), Item(name="", size=3)],
        [Item(name="ab", size=12), Item(name="c", size=3)],
    ]


@pytest.mark.parametrize("text", ['["a"]', ' ```json\n["a"]\n```', '```\r\n{"response": ["a"]}```'])
def test_fences_and_bare_lists(text):
    assert snapshots_of(list[str], text) == [[], [""], ["a"]]


@pytest.mark.parametrize("text", ['Sure! {"name": "a"}', "", '{"size": "x", "name": "a"}', '["a"]'])
def test_prose_and_wrong_values_give_nothing(text):
    assert snapshots_of(Item, text) == []


def test_a_wrong_item_ends_the_snapshots():
    assert snapshots_of(list[int], '[1, "x", 3]') == [[], [1]]


def test_nesting_is_limited():
    def depth(value):
        return 1 + depth(value[0]) if value else 1

    assert depth(snapshots_of({"type": "array"}, "[" * 100_000, 1000)[-1]) == MAX_DEPTH


def test_a_json_schema_gives_plain_data():
    schema = {"type": "object", "required": ["b"]}
    assert snapshots_of(schema, '{"a": ["x"]}') == [{}, {"a": []}, {"a": [""]}, {"a": ["x"]}]


class Cat(BaseModel):
    kind: Literal["cat"]
    toys: list[str] = []


class Catfish(BaseModel):
    kind: Literal["catfish"]
    depth: float = 0


class Tree(BaseModel):
    label: str = ""
    children: list["Tree"] = []


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", str_to_upper=True)

    when: datetime | None = None
    all_names: tuple[str, ...] = Field((), alias="allNames")
    pair: tuple[int, str] | None = None
    tags: set[int] = set()
    by_id: dict[int, Item] = {}
    anything: Any = None


class Renamed(BaseModel):
    rows: list[str]

    @model_validator(mode="before")
    @classmethod
    def rename(cls, data):
        data["rows"] = data.pop("lines")
        return data


@pytest.mark.parametrize(
    ("output_type", "value"),
    [
        (list[Annotated[Cat | Catfish, Field(discriminator="kind")]], [{"kind": "catfish", "depth": 1.5}]),
        ([Cat, Item], {"response": {"kind": "cat", "toys": ["a", "b"]}}),
        (list[int] | list[str], ["1", "2", "3"]),
        (list[Item] | dict[str, Item], {"response": {"a": {"name": "x"}, "b": {"name": "y"}}}),
        (Tree, {"children": [{"children": [{"label": "a"}, {}], "label": "b"}, {"label": "c"}]}),
        (Strict, {"allNames": ["a", "b"], "pair": [1, "a"], "tags": [1, 2], "by_id": {"1": {"name": "a"}}}),
        (Strict, {"anything": {"a": [1, [2, 3]]}, "extra": [[1], {"b": 2}], "when": "2020-01-02T03:04:05"}),
        (Renamed, {"lines": ["a", "b"]}),
        (list, [[1, 2], {"a": []}]),
        (set, [1, 2]),
    ],
)
@pytest.mark.parametrize("size", [1, 5])
async def test_the_last_snapshot_is_the_answer(output_type, value, size):
    text = json.dumps(value)
    seen = snapshots_of(output_type, text, size)
    assert seen[-1] == await Output(output_type).forms["final_result"].read(None, text)
    assert len(seen) > 1 or size > 1


def test_half_a_string_does_not_pass_for_another_value():
    seen = snapshots_of(Strict, '{"when": "2020-01-02T03:04:05"}')
    assert [each.when for each in seen] == [None, datetime(2020, 1, 2, 3, 4, 5)]
    assert snapshots_of(list[Literal["a", "ab"]], '["a", "ab"]', 4) == [["a"], ["a", "ab"]]


class Order(BaseModel):
    prices: list[int] = Field(min_length=2, max_length=3)
    total: int = 0

    @model_validator(mode="after")
    def add_up(self):
        self.total = self.prices[0] + sum(self.prices[1:])
        return self


def test_constraints_and_validators_see_the_whole_list():
    assert [each.total for each in snapshots_of(Order, '{"prices": [1, 2, 4, 8]}')] == [3, 7]


@pytest.mark.parametrize("kind", [set, frozenset, tuple, list, dict])
@pytest.mark.parametrize("held", [False, True])
def test_each_snapshot_of_a_collection_is_what_the_text_so_far_gives(kind, held):
    annotation = {tuple: tuple[str, ...], dict: dict[str, str]}.get(kind, kind[str])
    holder = create_model("Holder", items=(annotation, ...), note=(str, ""))
    rng = random.Random(3)
    for _ in range(20):
        words = ["".join(rng.choices("ab", k=rng.randint(0, 3))) for _ in range(8)]  # Many are the same.
        items = {str(at): word for at, word in enumerate(words)} if kind is dict else words
        text, size = json.dumps({"items": items, "note": "abc"} if held else items), rng.randint(1, 12)
        reader, expected = PartialJson(), []
        for start in range(0, len(text), size):
            reader.feed(text[start : start + size])
            reader.settle()
            if not held or "items" in reader.root:
                expected.append(holder(**reader.root) if held else kind(reader.root))
        seen = snapshots_of(holder if held else annotation, text, size)
        assert seen == [value for value, _ in groupby(expected)]
        assert all(type(each.items if held else each) is kind for each in seen)


def test_an_item_of_a_set_is_not_hashed_again_for_each_snapshot():
    hashed = []

    class Tag(BaseModel, frozen=True):
        id: int

        def __hash__(self):
            hashed.append(self.id)
            return self.id

    snapshots = Snapshots(Output(set[Tag]))
    for character in json.dumps([{"id": number} for number in range(30)]):
        snapshots.feed(character)
        snapshots.latest(NOTHING)
    assert hashed.count(0) == hashed.count(29) > 0


class Post(BaseModel):
    tags: set[str] = set()
    trail: list[str] = []
    title: str = ""

    @model_validator(mode="after")
    def add_title(self):
        self.tags.add(self.title)
        self.trail.append(self.title)
        return self


def test_a_validator_that_adds_to_a_collection_leaves_other_snapshots_alone():
    text = '{"tags": ["a"], "trail": ["b"], "title": "cd"}'
    assert snapshots_of(Post, text)[-1] == Post.model_validate_json(text)


validated = []
Counted = Annotated[int, AfterValidator(lambda number: validated.append(number) or number)]


class ModelRow(BaseModel):
    id: Counted


@dataclasses.dataclass
class DataRow:
    id: Counted


class DictRow(TypedDict):
    id: Counted


@pytest.mark.parametrize("row", [ModelRow, DataRow, DictRow])
@pytest.mark.parametrize("holder", ["list", "model", "dataclass", "typed dict", "map"])
def test_a_finished_item_is_validated_once(row, holder):
    class InModel(BaseModel):
        rows: list[row] | None
        note: str = ""

    rows = [{"id": number} for number in range(30)]
    output_type, value = {
        "list": (list[row], rows),
        "map": (dict[str, row], {str(each["id"]): each for each in rows}),
        "model": (InModel, None),
        "dataclass": (dataclasses.make_dataclass("InData", [("rows", tuple[row, ...])]), None),
        "typed dict": (TypedDict("InDict", {"rows": list[row]}), None),
    }[holder]
    validated.clear()
    snapshots_of(output_type, json.dumps(value or {"rows": rows, "note": "some more text"}), 3)
    assert validated == list(range(30))


@pytest.mark.parametrize("mode", ["tool", "native"])
async def test_stream_output(mode):
    async def reply(messages, info):
        for index, chunk in enumerate(['{"name": "a', 'b", "si', 'ze": 1', "2}"]):
            yield chunk if mode == "native" else {0: DeltaToolCall(None if index else "final_result", chunk)}

    agent = Agent(FunctionModel(stream_function=reply), output_type=Item, output_mode=mode)
    async with agent.run_stream("x") as result:
        seen = [each async for each in result.stream_output(debounce_by=None)]
    assert seen[:2] == [Item(name="a"), Item(name="ab")]
    assert seen[-1] == Item(name="ab", size=12)
