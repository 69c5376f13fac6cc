from headrace import SessionEventType as Type


def shown(events):
    """The text of each message that a viewer is left with, from the deltas alone."""
    texts = {}
    for event in events:
        if event.agent_id is None and event.type is Type.ASSISTANT_MESSAGE_DELTA:
            texts[event.data.message_id] = texts.get(event.data.message_id, "") + event.data.delta_content
        elif event.type is Type.ASSISTANT_MESSAGE_RETRACTED and event.data.message_id:
            del texts[event.data.message_id]
        elif event.agent_id is None and event.type is Type.ASSISTANT_MESSAGE:
            assert texts.get(event.data.message_id, "") == event.data.content
    return list(texts.values())


def data(events, name):
    return [event.data for event in events if event.type.value == name]
