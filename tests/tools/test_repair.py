"""A scripted model repairs a failing test, and both faces tell the same story."""

import shlex
import sys

from headrace import AgentOptions, Client, ToolResultBlock, ToolUseBlock, query
from tests.tools.running import make, scripted

TEST = f"{shlex.quote(sys.executable)} -B test_prices.py"
FILES = {
    "prices.py": "def total(prices):\r\n    return sum(prices[1:])\r\n",
    "test_prices.py": "from prices import total\n\nassert total([1, 2]) == 3\nprint('passed')\n",
}
STEPS = [
    ("Bash", {"command": TEST}),
    ("Grep", {"pattern": "def total"}),
    ("Read", {"file_path": "prices.py"}),
    (
        "Edit",
        {
            "file_path": "prices.py",
            "old_string": "\n    return sum(prices[1:])",
            "new_string": "\n    return sum(prices)",
        },
    ),
    ("Bash", {"command": TEST}),
]


def options(project):
    make(project, FILES)
    return {
        "model": scripted(*STEPS),
        "cwd": project,
        "permission_mode": "acceptEdits",
        "allowed_tools": [f"Bash({shlex.quote(sys.executable)} -B test_*)"],
    }


async def test_a_failing_test_is_repaired(tmp_path, no_leaks):
    messages = [m async for m in query(prompt="Fix the test", options=AgentOptions(**options(tmp_path)))]
    blocks = [block for m in messages if m.type in ("assistant", "user") for block in m.content]
    calls = [(block.name, block.input) for block in blocks if isinstance(block, ToolUseBlock)]
    results = [(not block.is_error, block.content) for block in blocks if isinstance(block, ToolResultBlock)]
    assert calls == STEPS
    assert [ok for ok, _ in results] == [False, True, True, True, True]
    assert "AssertionError" in results[0][1]
    assert results[-1][1] == "passed"
    assert not messages[-1].is_error
    assert (tmp_path / "prices.py").read_bytes() == b"def total(prices):\r\n    return sum(prices)\r\n"

    events = []
    async with Client() as client, await client.create_session(**options(tmp_path)) as session:
        session.on(events.append)
        await session.send_and_wait("Fix the test")

    def told(kind):
        return [event.data for event in events if event.type.value == f"tool.execution_{kind}"]

    assert [(data.tool_name, data.arguments) for data in told("start")] == calls
    assert [
        (d.success, d.result.content if d.success else d.error.message) for d in told("complete")
    ] == results
    assert "".join(data.partial_output for data in told("partial_result")).endswith("passed\n")
