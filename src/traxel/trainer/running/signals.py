"""Holds back Ctrl-C and SIGTERM until a run has saved."""

import contextlib
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType

logger = logging.getLogger(__name__)

GRACE_SECONDS = 3.0
"""How long a run may still take after a second signal."""
_ECHO_SECONDS = 0.1  # Some launchers send each signal twice, to the process and to its group.

_is_watching: list[bool] = []


@contextlib.contextmanager
def deferred_signals(received: list[int]) -> Iterator[None]:
    """Fills the list as signals arrive, and acts on the first when the block ends.

    A second Ctrl-C is not held back, and a second signal of which either is SIGTERM ends the process. Off the main
    thread, where Python delivers no signals, the list stays empty.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    # An ignored signal stays ignored, and None is a handler from C, which could not be put back.
    replaced = {n: h for n, h in handlers.items() if on_main_thread and h not in (signal.SIG_IGN, None)}

    def hold_back(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if signal.SIGINT in replaced:
            signal.signal(signal.SIGINT, replaced[signal.SIGINT])

    with contextlib.ExitStack() as cleanup:
        for number, handler in replaced.items():
            cleanup.callback(signal.signal, number, handler)
            signal.signal(number, hold_back)
        if signal.SIGTERM in replaced:
            cleanup.enter_context(_watchdog())
        yield
    if received:
        if callable(handler := replaced[signal.Signals(received[0])]):
            handler(received[0], None)
        raise SystemExit(128 + received[0])


@contextlib.contextmanager
def _watchdog() -> Iterator[None]:
    """Counts signals on a thread of its own, since a main thread that hangs in C runs no handler."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    has_ended = threading.Event()
    outer = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)

    def watch() -> None:
        seen: list[int] = []
        first_time = math.inf
        while numbers := reader.recv(64):
            if outer >= 0:  # An event loop's, which waits for its own signals.
                with contextlib.suppress(OSError):
                    os.write(outer, numbers)
            if not (ours := [number for number in numbers if number in (signal.SIGINT, signal.SIGTERM)]):
                continue
            seen, first_time = seen + ours, min(first_time, time.monotonic())
            is_second = len(seen) > 2 or time.monotonic() - first_time > _ECHO_SECONDS
            if is_second and signal.SIGTERM in seen and not has_ended.wait(GRACE_SECONDS):
                logger.error("Stopped by a second signal, without saving. The last checkpoint stands.")
                os._exit(128 + signal.SIGTERM)

    thread = threading.Thread(target=watch, name="traxel-signals", daemon=True)
    with reader, writer:
        thread.start()
        _is_watching.append(True)
        try:
            yield
        finally:
            _is_watching.pop()
            signal.set_wakeup_fd(outer)
            has_ended.set()
            writer.shutdown(socket.SHUT_WR)
            thread.join()


def _leave_the_watchdog() -> None:
    """A forked child inherits the descriptor, and its signals are not the trainer's."""
    if _is_watching:
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_leave_the_watchdog)
