"""The runtime. A run is one task that appends immutable events to one ordered log.

Read it in this order:

    run.py          the owner: starts, stops and cleans up
    loop.py         the steps: prompt, model request, tools, and round again
    model_call.py   one request, with retries and fallbacks
    tool_calls.py   the calls of one response
    chain.py        the capabilities' handlers, between the loop and the log
    log.py          the bounded hand-over between a writer and a reader

The other files are the contracts for what plugs in: model, tool, output, capability, effects and store.
"""
