"""A model's chat template. We render it, because the engine's binding drops the calls from a chat."""

from __future__ import annotations

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...exceptions import UserError
from ...messages.record import well_formed
from .chat import Turn


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})  # Jinja's own escapes for HTML.


class Template:
    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        file = folder / "chat_template.jinja"
        source = file.read_text("utf-8-sig") if file.exists() else config.get("chat_template")
        if isinstance(source, list):
            named = {entry["name"]: entry["template"] for entry in source}
            source = named.get("tool_use") or named.get("default")
        if not source:
            raise UserError("This model has no chat template. Choose its chat or instruct version.")
        self.source: str = source

        # The dialect of the `transformers` library, which templates are written for.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda f: datetime.now().strftime(f)}
        for name in ("bos_token", "eos_token", "unk_token"):
            token = config.get(name) or ""
            jinja.globals[name] = token["content"] if isinstance(token, dict) else token
        tree = jinja.parse(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source))  # Marks for training.
        self.handles_tools = "tools" in meta.find_undeclared_variables(tree)
        self._template = jinja.from_string(tree)

        added = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", [])
        controls = [re.escape(token["content"]) for token in added if token["special"]]
        self._before_control = re.compile(f"(?={'|'.join(controls) or '(?!)'})(.)")

    def render(self, chat: list[Turn], start: str = "", **variables: Any) -> str:
        """The prompt. `start` is the beginning of the reply, for the model to continue."""
        variables = {"messages": chat, "tools": None, "add_generation_prompt": True} | variables
        return well_formed(self._template.render(self._inert(variables)) + self._inert(start))

    def _inert(self, value: Any) -> Any:
        """A zero-width space in each control token, so that no text can end its turn and forge another."""
        if isinstance(value, str):
            return self._before_control.sub("\\1\u200b", value)
        if isinstance(value, dict):
            return {self._inert(key): self._inert(item) for key, item in value.items()}
        return [self._inert(item) for item in value] if isinstance(value, list) else value
