"""The page's inspector."""

import asyncio
import json
import re
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from headrace import SessionEventType
from headrace.core.store import SessionInfo
from headrace.messages import payloads as p
from headrace.sessions import unattended
from headrace.sessions.recorder import CRASH_GAP
from headrace.stores import MemoryStore
from tests.loopback import STALL, Pause, calls, chunk, deltas, events, status, text
from tests.server.page_support import (
    IN_A_BROWSER,
    REPLIES,
    button,
    chatting,
    exchange,
    expect,
    finished,
    folded,
    replaying,
    say,
)

pytestmark = IN_A_BROWSER

RECORDED = Path(__file__).parents[3] / "shared" / "corpus" / "recorded"
WAIT = 0.5
NONE = "\N{EN DASH}"


async def test_the_inspector_shows_totals_spans_and_json(page):
    reply = [Pause(0.2), *deltas("Hel"), Pause(0.2), *text("lo", usage=(1_000_000, 50))]
    async with chatting(page, reply, model="openai-chat:gpt-4o"):
        await say(page, "Go")
        await finished(page)
        await expect(page.locator("#figures")).to_contain_text("1M in · 50 out")
        await expect(page.locator("#figures")).to_contain_text("$2.50")

        await page.get_by_label("Phase").select_option("streaming")
        await page.get_by_label("Filter events").press_sequentially("DELTA hel")
        await expect(page.locator(".event")).to_have_count(1)
        await page.get_by_role("listbox").press("Home")
        assert json.loads(await page.locator("#detail pre").inner_text())["data"]["delta_content"] == "Hel"

        canvas = page.locator("canvas")
        await canvas.click(position={"x": (await canvas.bounding_box())["width"] / 2, "y": 30})
        await expect(page.locator("#detail h2")).to_have_text("assistant.usage")
        await expect(page.locator("#pointed")).to_contain_text("first token")


async def test_its_phases_are_those_of_the_events(page):
    async with chatting(page):
        phases = await page.evaluate("import('./static/inspector/trace.js').then((module) => module.PHASES)")
    listed = {kind: phase for phase, kinds in phases.items() for kind in kinds}
    assert listed == {kind.value: kind.phase for kind in SessionEventType if kind.phase}


async def test_a_session_of_50000_events_needs_few_elements(page):
    async with replaying(page, (payload for number in range(5000) for payload in exchange(number))):
        await expect(page.locator("#count")).to_have_text("50,000 events")
        await expect(page.locator(REPLIES).last).to_have_text("Answer 4999")
        await expect(page.locator(REPLIES).last).to_be_in_viewport()
        await expect(page.locator("#figures dd:not(.about)")).to_have_text(["500 ms", "3.3", "75K", NONE])
        assert await page.locator("*").count() < 2000

        await page.get_by_role("button", name="Show earlier").click()
        await expect(page.locator(".prompt").first).to_have_text("Question 4960")
        await expect(page.locator(".prompt", has_text="Question 4980")).to_be_in_viewport()
        await page.get_by_role("listbox").press("Home")
        await expect(page.locator(".event").first).to_contain_text("Question 0")
        await page.get_by_label("Filter events").fill("file1234.py")
        await expect(page.locator("#count")).to_have_text("2 of 50,000 events")


def figure(page, name):
    """Its value, and the lines below it."""
    return page.locator("#figures > div").filter(has=page.get_by_text(name, exact=True)).locator("dd")


async def check_figures(page, caller, input, cached, output, reasoning):
    """The times and the price are taken from the server's event, and the tokens from the caller."""
    path = "/sessions/" + page.url.partition("session=")[2]
    usage = (await caller.until(path, "assistant.usage"))[-1]["data"]
    spans = await folded(page, "session.trace.spans.map((span) => span.about)")
    told = f"{input:,} in{f' ({cached:,} cached)' * bool(cached)}, {output:,} out"
    assert told + f" ({reasoning:,} reasoning)" * bool(reasoning) in spans[0]
    totals = await folded(page, "session.trace.totals")
    assert [totals[name] for name in ("input", "cached", "output", "reasoning")] == [
        input,
        cached,
        output,
        reasoning,
    ]
    await expect(figure(page, "Cost").first).to_have_text(f"${usage['cost']:.4f}" if usage["cost"] else NONE)
    rate = float((await figure(page, "Tokens a second").first.text_content()).replace(",", ""))
    assert rate == pytest.approx(1000 * output / usage["duration"], abs=0.5)
    assert rate <= output / WAIT + 0.5


@pytest.mark.parametrize("reasoning", [0, 380], ids=["one chunk", "hidden reasoning"])
async def test_the_rate_covers_the_wait_in_which_a_reply_was_made(page, reasoning):
    usage = {
        "prompt_tokens": 9000,
        "completion_tokens": 400,
        "prompt_tokens_details": {"cached_tokens": 8000},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
    reply = [
        *deltas("All at once."),
        *chunk("stop"),
        *events({"choices": [], "usage": usage}),
        b"data: [DONE]\n\n",
    ]
    async with chatting(page, [Pause(WAIT), b"".join(reply)], model="openai-chat:gpt-4o") as caller:
        await say(page, "Go")
        await finished(page)
        await check_figures(page, caller, 9000, 8000, 400, reasoning)
        # For a million tokens: $2.50 in, $1.25 cached and $10 out.
        await expect(figure(page, "Cost")).to_have_text(["$0.0165", "1 request", ""])
        details = "8,000 cached" + " · 380 reasoning" * bool(reasoning)
        await expect(figure(page, "Tokens")).to_have_text(["9,400", "9,000 in · 400 out", details])


@pytest.mark.skipif(not RECORDED.exists(), reason="third-party recordings are not part of the project")
@pytest.mark.parametrize(
    "name",
    [
        "openai-chat/xai-reasoning",
        "openai-responses/openai-code-interpreter",
        "anthropic/anthropic-code-execution-cache",
        "gemini/google-thinking",
    ],
)
async def test_the_figures_agree_with_what_real_providers_reported(page, name):
    def last(keys):
        return int(([0, *re.findall(rf'"(?:{keys})": ?(\d+)', stream)])[-1])

    stream, expected = ((RECORDED / f"{name}.{end}").read_text() for end in ("sse", "json"))
    tokens, provider = json.loads(expected)["usage"], name.partition("/")[0].replace("gemini", "google")
    async with chatting(page, [Pause(WAIT), stream.encode()], model=f"{provider}:test") as caller:
        await say(page, "Go")
        await finished(page)
        cached, reasoning = (
            last("cached_tokens|cache_read_input_tokens"),
            last("reasoning_tokens|thoughtsTokenCount"),
        )
        await check_figures(page, caller, tokens["input"], cached, tokens["output"], reasoning)


async def test_failed_and_stopped_requests_are_counted_and_give_their_reason(page):
    busy = status(503, "Overloaded", {"retry-after": "0"})
    replies = busy, busy, text("Hi", usage=(9000, 0)), status(401, "Bad key"), [*deltas("Half"), STALL]
    async with chatting(page, *replies, model="openai-chat:gpt-4o"):
        await say(page, "One")
        await expect(figure(page, "Cost")).to_have_text(["$0.0225", "3 requests", "2 failed"])
        await say(page, "Two")
        await say(page, "Three")
        await expect(page.locator(REPLIES).last).to_have_text("Half")
        await button(page, "Stop").click()
        await expect(figure(page, "Cost")).to_have_text(["≥ $0.0225", "5 requests", "3 failed · 1 cut short"])
        await expect(figure(page, "Tokens").first).to_have_text("≥ 9,000")
        tones = await folded(page, "session.trace.spans.map((span) => span.tone ?? '')")
        assert tones == ["error", "error", "", "error", "error"]
        for reason in "Overloaded", "Overloaded", "first token", "Bad key", "cut short":
            await page.locator("canvas").press("ArrowDown")
            await expect(page.locator("#pointed")).to_contain_text(reason)


async def test_every_parallel_tool_has_a_span_that_can_be_clicked(page):
    async def work(name: str) -> str:
        await asyncio.sleep(1.5 if name == "slow" else 0.6)
        return "Done"

    names = ["a", "b", "c", "slow", "d", "e"]
    replies = calls(*(("work", {"name": name}) for name in names)), text("Done.")
    async with chatting(page, *replies, tools=[work], allowed_tools=["work"]):
        await say(page, "Go")
        await finished(page)
        canvas = page.locator("canvas")
        start, end = await folded(page, "[session.trace.lanes.tools[5][0].at, session.clock.now]")
        width = (await canvas.bounding_box())["width"] - 20
        for row, name in enumerate(names):
            await canvas.click(position={"x": 10 + width * (start + 200) / end, "y": 50 + 20 * row})
            await expect(page.locator("#pointed")).to_contain_text(f"work {name} ·")
        await canvas.hover(position={"x": (x := 10 + width * (start + 1200) / end), "y": 110})
        await page.mouse.wheel(0, -900)
        await canvas.click(position={"x": x, "y": 110})
        await expect(page.locator("#pointed")).to_contain_text("work slow ·")


async def test_times_are_the_runs_own_whatever_the_browsers_clock_or_a_crash(page, monkeypatch):
    async def stored(id, *steps):
        """Each step is how many seconds ago, and an event or a crash."""
        recorder = await unattended.create(store, SessionInfo(id, "/", 0, 0))
        for ago, payload in steps:
            with monkeypatch.context() as patched:
                patched.setattr(time, "time", lambda then=now - ago: then)
                if payload == "crash":
                    recorder.cursor += CRASH_GAP
                else:
                    recorder.add(payload)
        await recorder.save()
        await page.goto(f"{caller.url}/?session={id}")
        return recorder

    store, now = MemoryStore(), time.time()
    prompt, tool = p.UserMessageData("u", "Go"), p.ToolExecutionStartData("c", "build")
    await page.clock.set_system_time(now + 3600)
    async with chatting(page, store=store) as caller:
        recorder = await stored("running", (125, prompt), (125, tool))
        await expect(page.locator(".status")).to_have_text(re.compile(r"running · 2 min \d+ s"))
        await page.locator("canvas").press("Home")
        await expect(page.locator("#pointed")).to_have_text(re.compile(r"build · 2 min \d+ s"))
        await recorder.close()

        recorder = await stored(
            "crashed",
            *[
                (900, prompt),
                (900, p.ModelCallStartData("0", "its-own")),
                (898, p.AssistantMessageStartData("a")),
            ],
            *[(0, "crash"), (0, p.AssistantTurnEndData("0")), (0, p.SessionIdleData())],
            (0, p.SessionResumeData("crashed", datetime.now(UTC), "the-servers", 0, True)),
        )
        await expect(page.locator("#model")).to_have_text("its-own")
        await page.locator("canvas").press("Home")
        await expect(page.locator("#pointed")).to_have_text("its-own · 2 s · its process stopped")
        await recorder.close()


async def test_the_filter_takes_what_is_copied_from_the_json(page):
    failed = p.ToolExecutionCompleteData(
        "c", "Bash", False, error=p.ErrorDetail('No "a b" in C:\\tmp', "failed")
    )
    async with replaying(page, [*exchange(1), failed]):
        await expect(page.locator("#count")).to_have_text("11 events")
        await page.get_by_role("listbox").press("End")
        await expect(page.locator("#detail pre")).to_contain_text("tool.execution_complete")
        lines = (await page.locator("#detail pre").inner_text()).splitlines()
        copied = [line for line in lines if re.search('"(success|message|cursor|error)"', line)]
        assert len(copied) == 4
        for query in [*copied, "".join(copied), r"c:\tmp", '"a b"', '"cursor": 1', '"duration": 1500.0']:
            await page.get_by_label("Filter events").fill("")
            await expect(page.locator("#count")).to_have_text("11 events")
            await page.get_by_label("Filter events").fill(query)
            await expect(page.locator("#count")).to_have_text("1 of 11 events")
