"""The benchmarks at a tiny size, with our own contenders only."""

import asyncio
import json
import re
import sys
from contextlib import closing, nullcontext
from xml.etree import ElementTree

import pytest

from benchmarks import measures, stores
from benchmarks.__main__ import main
from benchmarks.report import table
from benchmarks.rows import all_rows
from benchmarks.script import Script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
QUICK = ["--quick", "--python", sys.executable]


@pytest.mark.parametrize(
    ("rows", "contenders"),
    [
        (["text"], "query,session,redact"),
        (["memory", "snapshots", "text-gzip", "text-anthropic", "arguments-openai-responses"], "agent"),
        (["rounds", "work", "live"], "agent,aiohttp+msgspec"),
    ],
)
def test_our_contenders_give_the_right_output(rows, contenders, tmp_path):
    saved = tmp_path / "figures.json"
    assert main([*rows, *QUICK, "--only", contenders, "--json", str(saved)]) == 0
    results = json.loads(saved.read_text())["rows"]
    for row in rows:
        assert {name for name, got in results[row].items() if "figure" in got} == set(contenders.split(","))


def test_a_run_is_compared_with_saved_figures_profiled_and_drawn(tmp_path, capsys):
    saved, chart = tmp_path / "peers.json", tmp_path / "chart.svg"
    saved.write_text(json.dumps({"rows": {"start-up": {"agno": {"figure": 1e9}}}}))
    options = ["--only", "agent", "--against", str(saved), "--profile", "--chart", str(chart)]
    assert main(["start-up", *QUICK, *options]) == 0
    printed = capsys.readouterr().out
    assert "5x met" in printed and "from peers.json" in printed and "%  headrace" in printed
    assert {"agno", "Agent"} <= set(ElementTree.parse(chart).getroot().itertext())


def test_goals_are_judged_against_the_cheapest_peer_that_worked():
    figures = {"agno": 40, "strands": 90, "aiohttp+msgspec": 1, "agent": 5, "query": 2}
    got = {name: {"figure": figure} for name, figure in figures.items()} | {"langgraph": {"error": "Boom"}}
    lines = table(all_rows()["text"], {"text": got}).splitlines()[2:]
    cells = {name.strip(): [*map(str.strip, rest)] for _, name, *rest in (line.split("|") for line in lines)}
    assert cells["headrace agent"][:3] == ["5.00 µs", "8.00x", "20x MISSED"]
    assert cells["headrace query"][:3] == ["2.00 µs", "20.0x", "15x met"]
    assert cells["langgraph"][:4] == ["failed", "", "", "Boom"]


@pytest.mark.parametrize(
    ("kind", "streams", "fault"), [("text", False, "streamed text"), ("rounds", True, "tool calls")]
)
async def test_a_contender_that_skips_work_fails(kind, streams, fault):
    async def run(prompt, show):
        answer = Script.last_in(prompt.encode()).answer("openai-chat")
        show(answer if streams else "")
        return answer

    with pytest.raises(AssertionError, match=f"Wrong {fault}"):
        await measures.stream(lambda dialect, tools: run, nullcontext(), kind=kind, size=3, repeats=1)


@pytest.mark.parametrize(
    "name", ["sqlite", *(pytest.param(name, marks=pytest.mark.external) for name in ("postgres", "redis"))]
)
def test_each_store_gives_the_right_output(name, monkeypatch, capsys):
    monkeypatch.setattr(stores, "SIZES", [(2, 3)])
    monkeypatch.setattr(stores, "SAMPLES", 2)
    stores.main([name])
    rows = re.findall(r"^\| ([a-z ]+?) +\| [\d.,]+ / [\d.,]+ / [\d.,]+ +\|$", capsys.readouterr().out, re.M)
    assert len(rows) == 8 and {"fork", "resume", "rewind", "replay", "delete"} <= set(rows)


def test_the_stopwatch_tells_one_long_turn_from_many_short_ones(monkeypatch):
    clock = [0]
    monkeypatch.setattr(stores.time, "thread_time", lambda: clock[0])

    async def work():
        for cost in 2, 5, 3:
            await asyncio.sleep(0)
            clock[0] += cost

    async def run():
        clock[0] += 100
        await watch.time("work", work())

    watch = stores.Stopwatch()
    with closing(asyncio.SelectorEventLoop(watch)) as loop:
        loop.run_until_complete(run())
    [(_, _, longest_turn)] = watch.samples["work"]
    assert longest_turn == 5
