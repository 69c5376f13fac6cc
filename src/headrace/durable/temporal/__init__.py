"""Durable runs on Temporal: each unit is an activity.

An activity's only argument is the id of its job. It fetches the job with a query, which Temporal does not
record. So the history holds each message once, however long the conversation, and no key and no `deps`.
"""

from ...exceptions import needs_extra

with needs_extra("temporal"):
    from .activities import AgentPlugin
    from .durability import TemporalDurability, answer_permission

__all__ = ["AgentPlugin", "TemporalDurability", "answer_permission"]
