"""Scripted models for the tests of capabilities."""

from headrace.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from headrace.testing import FunctionModel


class Script(FunctionModel):
    """Gives each reply in turn, then "done". A reply is text, or `(tool, arguments)`, or a list of those."""

    def __init__(self, *replies):
        super().__init__(self._reply)
        self.replies = list(replies)
        self.infos = []
        self.requests = []

    def _reply(self, messages, info):
        self.infos.append(info)
        self.requests.append(messages)
        reply = self.replies.pop(0) if self.replies else "done"
        items = reply if isinstance(reply, list) else [reply]
        return ModelResponse([TextPart(i) if isinstance(i, str) else ToolCallPart(*i) for i in items])

    def offered(self, request=0):
        return [tool.name for tool in self.infos[request].function_tools]


def results(messages):
    return [part for message in messages for part in message.parts if isinstance(part, ToolReturnPart)]
