"""What a release has stored keeps opening."""

import sqlite3
from contextlib import closing
from pathlib import Path

from headrace import Client, SessionEventType
from tests.session.grammar import assert_legal
from tests.support import Script, assert_valid_history


async def test_version_1_opens_whole_and_goes_on(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "old.db")) as db:
        db.executescript(Path(__file__).with_name("version_1.sql").read_text())
    async with Client(store=path, tools=[]) as client:
        session = await client.resume_session("old", model=(model := Script("Yes.")))
        await session.send_and_wait("Still there?")
        events = await client.stored_events("old")
    assert_legal(events)
    assert SessionEventType.UNKNOWN not in {event.type for event in events}
    answers = [event.data.content for event in events if event.type is SessionEventType.ASSISTANT_MESSAGE]
    assert answers == ["Let me see.", "Low tide is at 06:10.", "Half", "Yes."]
    assert_valid_history(history := model.requests[0])
    assert (history[0].parts[0].content[1].data, history[1].parts[0].signature) == (b"\x89PNG", "sig")
    assert (history[2].parts[0].content, history[5].state) == ({"low": "06:10"}, "interrupted")
