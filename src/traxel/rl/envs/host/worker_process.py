"""The program that an environment worker runs. It imports no JAX, and never the user's main script."""

import fcntl
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.rl.envs import calls
from traxel.rl.envs.host.board import Board
from traxel.rl.envs.host.group import LocalEnvs
from traxel.rl.spaces import Space, map_space

_SECONDS_AWAKE = 0.0005


class Inbox:
    """Waits for messages. Waking a process can take as long as a step does, so it stays awake for a moment first."""

    def __init__(self, connection: Connection) -> None:
        self._poller = select.poll()  # The connection's own `poll` builds a new selector at every call.
        self._poller.register(connection, select.POLLIN)

    def wait(self, timeout_seconds: float | None) -> bool:
        """Returns whether a message has come, or the pipe has closed."""
        bedtime = time.perf_counter() + _SECONDS_AWAKE
        while time.perf_counter() < bedtime:
            if self._poller.poll(0):
                return True
            os.sched_yield()  # There may be more workers than cores.
        return bool(self._poller.poll(timeout_seconds and 1000 * timeout_seconds))


def serve(connection: Connection) -> None:
    """Answers each (method, arguments) with (True, result) or (False, error), until the pipe closes."""
    try:
        # The functions are pickled twice over, since their imports need the path first.
        sys.path[:], pickled_functions, (should_renew, reading), memory, n_envs, rows = connection.recv()
        setup, factory = pickle.loads(pickled_functions)
        if setup is not None:
            setup()
        envs = LocalEnvs([factory() for _ in range(n_envs)[rows]], factory, should_renew, reading)
        board = Board(memory, envs.observation_space, envs.action_space, reading.log_info, n_envs)
        connection.send((True, None))
        inbox = Inbox(connection)
        while inbox.wait(None):
            method, arguments = connection.recv()
            result = answer(envs, board, rows, method, arguments)
            if method == "close":
                return
            connection.send((True, result))
    except Exception as error:
        if not connection.closed:
            _report(connection, error if type(error) is UsageError else traceback.format_exc())


def answer(envs: LocalEnvs, board: Board, rows: slice, method: str, arguments: tuple[Any, ...]) -> Any:
    """A step goes through the board, and its answer is only whether the environments have lives."""
    if method != "step":
        answered = getattr(envs, method)(*arguments)
        return list(map(calls.pack, answered)) if method == "call" else answered
    result = envs.step(map_space(lambda _, shared: shared[rows], envs.action_space, board.action))
    write(envs.observation_space, board.observation, rows, result.observation)
    board.reward[rows], board.terminated[rows], board.truncated[rows] = (
        result.reward,
        result.terminated,
        result.truncated,
    )
    board.lost_life[rows] = False if result.lost_life is None else result.lost_life
    board.success[rows] = envs.successes(range(envs.n_envs))  # The trainer may cut an episode at any step.
    for key, shared in board.extras.items():
        shared[rows] = result.extras[key]
    return result.lost_life is not None


def write(space: Space, shared: Any, rows: slice, values: Any) -> None:
    map_space(lambda _, leaf, own: np.copyto(leaf[rows], own), space, shared, values)


def _report(connection: Connection, error: UsageError | str) -> None:
    try:
        connection.send((False, error))
    except OSError:
        return  # The trainer is gone, and that was the error.


def _exit_with_parent(parent: int) -> None:
    """A worker that is stuck inside its environment would never see the pipe close."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main(descriptor: int, parent: int) -> None:
    # A scheduler signals every process of a job, and the trainer needs its workers to finish the epoch.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # On Linux, the SIGIO from a closed stdin ends even a worker that is stuck in C with the GIL held.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    serve(Connection(descriptor))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
