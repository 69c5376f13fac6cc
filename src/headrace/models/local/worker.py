"""The child process: reads pickled requests, and writes the pieces of each reply."""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
from collections.abc import Iterator

from ...exceptions import HeadraceError, ModelError, needs_extra
from .chat import Piece, Request


def _read(requests: queue.SimpleQueue[Request]) -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)  # The parent is gone.


def serve(source: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not land among the replies.
    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(requests,), daemon=True).start()

    def answer(request: Request) -> Iterator[Piece | HeadraceError]:
        try:
            with needs_extra("local"):
                from .engine import load
                from .reply import reply
            yield from reply(load(source), request)
        except HeadraceError as error:
            yield error
        except Exception as error:
            yield ModelError(f"The local model failed: {error}")

    while True:
        for piece in answer(requests.get()):
            pickle.dump(piece, replies)
            replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
