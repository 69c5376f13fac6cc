"""Headrace: a runtime for LLM agents, built around one ordered event stream."""

from .core.context import RunContext
from .core.tool import Tool
from .core.usage import RunUsage, UsageLimits
from .exceptions import *  # noqa
from .faces.agent import *  # noqa
from .faces.options import AgentOptions
from .messages import *  # noqa
