"""Prompts for a model whose template knows no tools. Each asks one easy question, in few tokens."""

from __future__ import annotations

import json
import re
from itertools import zip_longest
from typing import Any, TypeAlias

from ...core.model import ToolDefinition
from .chat import Turn, merged, turn

Question: TypeAlias = tuple[list[Turn], str]
"""A chat, and the start of the reply."""

# A tool's own summary serves as the example of its use. These show where the border lies.
EXAMPLES = [
    ("Why is the sky blue?", "knowledge"),
    ("Open notes.txt", "tool"),
    ("Good morning", "knowledge"),
    ("Book a table for two", "tool"),
    ("Write a poem about the sea", "knowledge"),
    ("What does lib/main.c do?", "tool"),
    ("How do I undo a commit?", "knowledge"),
    ("How much is my balance today?", "tool"),
    ("Write code to sort a list", "knowledge"),
    ("Which photos are in this folder?", "tool"),
    ("Explain how vaccines work", "knowledge"),
    ("Review report.yaml", "tool"),
]
# Small models are trained on calls in this form.
CALLING = """\
You are an expert in composing functions. Given a question and a set of functions, \
call the one that achieves the purpose.

You have access to the following tools:
<tools>{tools}</tools>"""
CALL_START = '<tool_call>[{"name": "'


def summary(description: str) -> str:
    """The first sentence."""
    return re.split(r"(?<!e\.g\.)(?<!i\.e\.)(?<=[.!?]) ", " ".join(description.split()), maxsplit=1)[0][:160]


def purpose(tool: ToolDefinition) -> str:
    return summary(tool.description) or tool.name.replace("_", " ")


def gist(text: str, limit: int = 400) -> str:
    """One line, with both ends of a long text: a request tends to come first or last."""
    line = " ".join(text.split())
    return line if len(line) <= limit else f"{line[: limit // 2]} ... {line[-limit // 2 :]}"


def is_prompt(item: Turn) -> bool:
    return item["role"] == "user" and "feedback" not in item


def need_prompt(tools: list[ToolDefinition], chat: list[Turn]) -> Question:
    """Does the last message need a tool?"""
    task = (
        'Label each message. "knowledge": it can be answered from general knowledge or is small talk. '
        '"tool": it needs the user\'s own files or data, live information, or an action.'
    )
    examples = [(purpose(tool), "tool") for tool in tools] + EXAMPLES
    examples += [(message, "tool") for message in _served_before(chat)]
    done = "".join(f"Message: {message}\nLabel: {label}\n\n" for message, label in examples)
    return [turn("user", task)], f"{done}Message: {gist(chat[-1]['content'])}\nLabel:"


def telling_names(tools: list[ToolDefinition]) -> dict[str, ToolDefinition]:
    """Each tool under the first words of its purpose. The model goes by names, and "Grep" tells it little."""
    named: dict[str, ToolDefinition] = {}
    for tool in tools:
        name = "_".join(re.findall(r"\w+", purpose(tool).lower())[:5])
        named[f"{name}_{tool.name}" if name in named else name] = tool
    return named


def choice_prompt(tools: dict[str, ToolDefinition], chat: list[Turn]) -> Question:
    """Which tool?"""
    described = [
        {
            "name": name,
            "description": purpose(tool),
            "parameters": {key: {"type": "string"} for key in argument_schema(tool)["properties"]},
        }
        for name, tool in tools.items()
    ]
    message = " ".join([*_served_before(chat), gist(chat[-1]["content"])])
    return [turn("system", CALLING.format(tools=as_json(described))), turn("user", message)], CALL_START


def _served_before(chat: list[Turn]) -> list[str]:
    """The previous message, if it took a tool: "And in Rome?" means nothing alone."""
    served = False
    for item in reversed(chat[:-1]):
        if is_prompt(item):
            return [gist(item["content"])] if served else []
        served |= item["role"] == "tool"
    return []


def arguments_prompt(tool: ToolDefinition, chat: list[Turn]) -> Question:
    """With which arguments? The instructions stay out: a folder named there leads to invented paths."""
    schema = argument_schema(tool)
    described = {"name": tool.name, "description": gist(tool.description), "parameters": schema["properties"]}
    described |= {"$defs": schema["$defs"]} if "$defs" in schema else {}
    plain = without_tools(chat, on_failure="Call it again with better arguments for")
    recent = [item for item in plain if item["role"] != "system"][-3:]
    task = turn("system", CALLING.format(tools=as_json([described])))
    return [task, *recent], f'{CALL_START}{tool.name}", "arguments":'


def argument_schema(tool: ToolDefinition) -> dict[str, Any]:
    """Only the required arguments, if there are any: a small model fills the rest with inventions."""
    schema = tool.parameters_json_schema
    properties, required = schema.get("properties", {}), schema.get("required")
    kept = {name: properties.get(name, {}) for name in required} if required else properties
    return schema | {"type": "object", "properties": kept, "additionalProperties": False}


def without_tools(chat: list[Turn], on_failure: str = "Tell me what went wrong with") -> list[Turn]:
    """The chat with each call and its result told in the user's words."""
    plain: list[Turn] = []
    question, calls = "", {}
    for item, following in zip_longest(chat, chat[1:]):
        if "tool_calls" in item:
            calls = {call["id"]: call["function"]["arguments"] for call in item["tool_calls"]}
        elif item["role"] == "tool":
            arguments = gist(as_json(calls.get(item["tool_call_id"], {})), 200)
            worked = item["outcome"] == "success"
            call = f"The tool {item['name']} was called with {arguments}"
            text = f"{call} and returned:\n" if worked else f"{call} and failed:\n"
            text += item["content"] or "(nothing)"
            if not following or following["role"] != "tool":
                ask = "Use this result to reply briefly to" if worked else on_failure
                text += f"\n\n{ask} my message: {gist(question)}"
            plain.append(turn("user", text))
        else:
            question = item["content"] if item["role"] == "user" else question
            plain.append(item)
    return merged(plain)


def json_prompt(chat: list[Turn], schema: dict[str, Any]) -> list[Turn]:
    """The grammar forces the form. The model must also see it, to know what belongs where."""
    return merged(
        [*without_tools(chat), turn("user", f"Reply in JSON that follows this schema: {as_json(schema)}")]
    )


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
