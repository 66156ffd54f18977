"""Holds back Ctrl-C and SIGTERM until a run has saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that fills as signals arrive, and acts on the first when the block ends.

    A second Ctrl-C is not held back. Off the main thread, where Python delivers no signals, the list
    stays empty.
    """
    received: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    # An ignored signal stays ignored, and None is a handler from C, which could not be put back.
    replaced = {n: h for n, h in handlers.items() if on_main_thread and h not in (signal.SIG_IGN, None)}

    def hold_back(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if signal.SIGINT in replaced:
            signal.signal(signal.SIGINT, replaced[signal.SIGINT])

    for number in replaced:
        signal.signal(number, hold_back)
    try:
        yield received
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
    if received:
        if callable(handler := replaced[signal.Signals(received[0])]):
            handler(received[0], None)
        raise SystemExit(128 + received[0])
