"""A prompt goes where it was written, once, and is never lost."""

import asyncio
import base64
import re

import pytest

from tests.loopback import STALL, deltas, text
from tests.server.page_support import (
    IN_A_BROWSER,
    REPLIES,
    button,
    chatting,
    expect,
    finished,
    prompts_sent,
    say,
)

pytestmark = IN_A_BROWSER


async def hold(page, pattern, *, after_arrival=False):
    """Holds back POSTs, or only their responses, until the returned event is set."""
    released = asyncio.Event()

    async def handle(route):
        if route.request.method != "POST" or released.is_set():
            return await route.fallback()
        if after_arrival:
            await route.fetch()
            return None  # The response never comes.
        await released.wait()
        return await route.fallback()

    await page.route(pattern, handle)
    return released


async def files_are_kept(page, count):
    """The browser takes a moment to read and store them."""
    await page.evaluate(
        """async (count) => {
          const result = (request) => new Promise((done) => (request.onsuccess = () => done(request.result)));
          const database = await result(indexedDB.open("headrace.unsent /"));
          while ((await result(database.transaction("files").objectStore("files").count())) < count);
          database.close();
        }""",
        count,
    )


async def test_on_a_slow_link_prompts_and_drafts_stay_with_their_session(page):
    async with chatting(page, text("Other."), text("A."), text("B.")) as caller:
        await caller.until(await caller.start("Elsewhere"))
        released = await hold(page, "**/sessions")
        await say(page, "One")
        await say(page, "Two")
        await page.keyboard.type("A draft")
        await expect(page.locator("#waiting .prompt p")).to_have_text(["One", "Two"])
        await page.get_by_role("link", name="Elsewhere").click()
        await expect(page.locator("#unsent .title")).to_have_text(["One", "Two"])
        await expect(page.locator("#prompt")).to_have_value("")
        released.set()
        await expect(page.locator("#unsent")).to_be_hidden()
        await expect(page.locator(".prompt p")).to_have_text(["Elsewhere"])
        await page.locator("#sessions a", has_text="One").click()
        await expect(page.locator(REPLIES)).to_have_text(["A.", "B."])
        await expect(page.locator("#prompt")).to_have_value("A draft")
        assert prompts_sent(caller.provider) == ["One", "Two"]


@pytest.mark.parametrize("arrived", [False, True])
async def test_a_reload_while_a_prompt_hangs_loses_nothing_and_repeats_nothing(page, arrived):
    async with chatting(page, text("A."), text("B.")) as caller:
        released = await hold(page, "**/messages", after_arrival=arrived)
        file = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Noted"}
        await page.locator("#picker").set_input_files(file)
        await say(page, "One")
        await say(page, "Two")
        await page.keyboard.type("Three")
        await files_are_kept(page, 1)
        await expect(page.locator("#waiting small").first).to_have_text("Sending…")
        await expect(page.locator("#connection")).to_have_text("Live")
        await page.reload()
        await expect(page.locator("#waiting .prompt p")).to_have_text(["One", "Two"])
        released.set()
        await page.reload()
        await finished(page, 2)
        await expect(page.locator(".prompt p")).to_have_text(["One", "Two"])
        await expect(page.locator("#prompt")).to_have_value("Three")
        assert prompts_sent(caller.provider) == ["One\n\nAttached, notes.txt:\n\nNoted", "Two"]


async def test_a_server_that_hangs_or_is_away_is_reported_until_it_is_back(page):
    async with chatting(page, [*deltas("Going"), STALL], text("B.")):
        await say(page, "One")
        await expect(page.locator(REPLIES)).to_have_text("Going")
        held = []
        await page.route("**/sessions**", lambda route: held.append(route))
        await expect(page.locator("#connection")).to_have_text("Not responding…")
        await page.route(re.compile("/sessions|/me"), lambda route: route.abort())
        await held[0].abort()
        await say(page, "Two")
        await button(page, "Stop").click()
        await expect(page.locator("#problem")).to_have_text("The server cannot be reached.")
        await expect(page.locator("#waiting small")).to_contain_text("Trying again")
        await page.unroute_all(behavior="ignoreErrors")
        await expect(page.locator("#waiting small")).to_have_text("Waiting for its turn")
        await expect(page.locator("#problem")).to_be_empty()
        await expect(page.locator("#connection")).to_have_text("Live")


async def test_a_queued_prompt_outlasts_a_reload_and_can_be_withdrawn(page):
    async with chatting(page, [*deltas("Going"), STALL], text("Kept.")) as caller:
        for prompt in "One", "Unwanted", "Wanted":
            await say(page, prompt)
        await expect(button(page, "Withdraw")).to_have_count(2)
        await page.reload()
        await expect(page.locator("#waiting .prompt p")).to_have_text(["Unwanted", "Wanted"])
        await button(page, "Withdraw").first.click()
        await expect(page.locator("#prompt")).to_have_value("Unwanted")
        await button(page, "Stop").click()
        await finished(page, 2)
        assert "Unwanted" not in str(prompts_sent(caller.provider))


async def test_files_come_by_picker_paste_and_drop_and_a_refused_prompt_comes_back(page):
    async def give(kind, name, media_type, data):
        await page.evaluate(
            """([kind, name, type, data]) => {
              const given = new DataTransfer();
              given.items.add(new File([new Uint8Array(data)], name, { type }));
              const event = kind === "paste"
                ? new ClipboardEvent(kind, { clipboardData: given, bubbles: true })
                : new DragEvent(kind, { dataTransfer: given, bubbles: true });
              document.querySelector("#prompt").dispatchEvent(event);
            }""",
            [kind, name, media_type, list(data)],
        )

    async with chatting(page, text("Seen."), text("Next."), limits={"max_body_bytes": 4096}) as caller:
        async with page.expect_file_chooser() as chooser:
            await button(page, "Attach files").click()
        notes = {
            "name": "notes.csv",
            "mimeType": "application/vnd.ms-excel",
            "buffer": b"\xef\xbb\xbfa,b\r\n",
        }
        await (await chooser.value).set_files(notes)
        await give("paste", "shot.png", "image/png", b"png")
        await give("drop", "program.exe", "", b"\xff\xfe\x00")
        await give("drop", "large.txt", "text/plain", b"x" * 4000)
        await expect(page.locator("#problem")).to_contain_text("large.txt is too large")
        await files_are_kept(page, 3)
        await page.reload()
        await expect(page.locator("#files bdi")).to_have_text(["notes.csv", "shot.png", "program.exe"])

        await say(page, "Look")
        await say(page, "Then this")
        await expect(page.locator("#waiting small")).to_contain_text(
            ["Cannot attach program.exe", "Waits for"]
        )
        await button(page, "Take back").last.click()
        await expect(button(page, "Take back")).to_have_count(1)
        await button(page, "Take back").click()
        await expect(page.locator("#prompt")).to_have_value("Look\n\nThen this")
        await button(page, "Remove program.exe").click()
        await say(page, "Look")
        await finished(page)
        await expect(page.locator(".file bdi, bdi.file")).to_have_text(["shot.png", "notes.csv"])
        await expect(page.locator(".prompt p")).to_have_text("Look")
        sent = str(prompts_sent(caller.provider))
        assert "a,b\\n" in sent and f"image/png;base64,{base64.b64encode(b'png').decode()}" in sent
