"""Keeps a record of a run in audit.jsonl, with the API key left out of it."""

import json
from pathlib import Path

from headrace import Agent
from headrace.capabilities import AuditLog, Redact
from headrace.testing import TestModel

LOG = Path("audit.jsonl")


def read_settings() -> dict[str, str]:
    """Read the service's settings."""
    return {"region": "eu-west", "api_key": "sk-live-4f9a8b7c6d5e"}


# TestModel calls each tool and then answers. For a real model, give its name: "openai:gpt-5".
agent = Agent(TestModel(), tools=[read_settings], capabilities=[Redact(r"sk-[\w-]{8,}"), AuditLog(LOG)])
result = agent.run_sync("Which region are we in?")

with LOG.open(encoding="utf-8") as lines:
    for entry in map(json.loads, lines):
        if entry["run_id"] == result.run_id:
            detail = entry.get("prompt") or entry.get("outcome") or entry.get("part", {}).get("content", "")
            print(f"{entry['time']}  {entry['event_kind']:22}{detail}")
