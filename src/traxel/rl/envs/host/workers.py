"""Environments that are stepped in worker processes."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from traxel.errors import RunError, UsageError, summarize
from traxel.rl.batches import to_space_type
from traxel.rl.envs import calls
from traxel.rl.envs.calls import Call, Outcome
from traxel.rl.envs.host import worker_process
from traxel.rl.envs.host.board import Board
from traxel.rl.envs.host.group import EnvGroup, GroupStep, LocalEnvs, Mask, Seeds
from traxel.rl.envs.host.resume_state import ResumeState
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.envs.reading import Reading
from traxel.rl.spaces import Space, map_space
from traxel.secrets import redact_text

_SECONDS_TO_START = 120
_SECONDS_TO_CLOSE = 2


class WorkerEnvs(EnvGroup):
    """Shares `n_envs` environments among `n_workers` processes. The results do not depend on how."""

    def __init__(
        self,
        factory: Callable[[], Any],
        spaces: tuple[Space, Space],
        *,
        n_envs: int,
        n_workers: int,
        should_renew: bool,
        reading: Reading,
        keeps_a_share: bool,
        timeout_seconds: float | None,
        setup: Callable[[], object] | None,
    ) -> None:
        if n_workers + keeps_a_share > n_envs:
            raise UsageError(f"n_workers is {n_workers}, but there are only {n_envs} environments. Lower it.")
        try:
            self._pickled_functions = cloudpickle.dumps((setup, factory))
        except Exception as error:
            raise UsageError(
                f"The environment's factory cannot be sent to workers ({summarize(error)}). "
                "Define it at the top of a module, or set n_workers=0."
            ) from error
        self.n_envs = n_envs
        self.observation_space, self.action_space = spaces
        self._should_renew, self.reading, self._timeout = should_renew, reading, timeout_seconds
        self._shares = [
            slice(rows[0], rows[-1] + 1) for rows in np.array_split(range(n_envs), n_workers + keeps_a_share)
        ]
        self._own: LocalEnvs | None = None
        if keeps_a_share:
            self._own = LocalEnvs([factory() for _ in range(n_envs)[self._shares[-1]]], factory, should_renew, reading)
        self._n_workers = n_workers
        self._workers: list[_Worker] = []
        self._stop_at_exit = weakref.finalize(self, _stop, self._workers)
        self._start()

    def reset(self, mask: Mask, seeds: Seeds) -> Any:
        requests = {i: (mask[share], seeds[share]) for i, share in enumerate(self._shares) if mask[share].any()}
        return self._join(self._call("reset", requests))

    def step(self, actions: Any) -> GroupStep:
        board = self._board
        worker_process.write(self.action_space, board.action, slice(None), to_space_type(self.action_space, actions))
        has_lives = self._call("step", dict.fromkeys(range(len(self._shares)), ()))[0]
        observation = map_space(lambda _, leaf: leaf.copy(), self.observation_space, board.observation)
        flags = board.terminated.copy(), board.truncated.copy()
        lost_life = board.lost_life.copy() if has_lives else None
        extras = {key: shared.copy() for key, shared in board.extras.items()} or ()
        return GroupStep(observation, board.reward.copy(), *flags, lost_life=lost_life, extras=extras)

    def successes(self, indices: Iterable[int]) -> list[float]:
        return [self._board.success[index] for index in indices]

    def info_keys(self) -> set[str]:
        return set().union(*self._call_all("info_keys"))

    def offered_mask(self) -> str | None:
        return self._call("offered_mask", {0: ()})[0]

    def time_limit(self) -> int | None:
        return self._call("time_limit", {0: ()})[0]

    def get_statistics(self) -> dict[int, Statistics]:
        return self._gather("get_statistics")

    def set_statistics(self, statistics: Mapping[int, Statistics]) -> None:
        self._scatter("set_statistics", statistics)

    def call(self, call: Call) -> list[Outcome]:
        return [calls.unpack(outcome) for share in self._call_all("call", call) for outcome in share]

    def repeat_calls(self, batch: list[Call]) -> None:
        self._call_all("repeat_calls", batch)

    def was_called(self) -> bool:
        return any(self._call_all("was_called"))

    def remake(self) -> bool:
        return all(self._call_all("remake"))

    def has_resume_states(self) -> bool:
        return bool(self._call("has_resume_states", {0: ()})[0])

    def get_resume_states(self) -> dict[int, ResumeState]:
        return self._gather("get_resume_states")

    def set_resume_states(self, states: Mapping[int, ResumeState]) -> bool:
        return all(self._scatter("set_resume_states", states))

    def close(self) -> None:
        self._stop_at_exit()
        if self._own:
            self._own.close()

    def _start(self) -> None:
        with self._stopping_on_failure(), tempfile.TemporaryFile() as memory:
            self._board = Board(
                memory.fileno(), self.observation_space, self.action_space, self.reading.log_info, self.n_envs
            )
            for index, rows in enumerate(self._shares[: self._n_workers]):
                self._workers.append(_Worker(index, memory.fileno()))
                how = self._should_renew, self.reading
                self._workers[index].send((sys.path, self._pickled_functions, how, memory.fileno(), self.n_envs, rows))
            for worker in self._workers:
                worker.receive(self._timeout and max(self._timeout, _SECONDS_TO_START))

    def _gather(self, method: str) -> dict[int, Any]:
        answers = zip(self._shares, self._call_all(method), strict=True)
        return {int(share.start) + index: each for share, answer in answers for index, each in answer.items()}

    def _scatter(self, method: str, by_env: Mapping[int, Any]) -> list[Any]:
        in_shares = (
            {int(index - share.start): each for index, each in by_env.items() if share.start <= index < share.stop}
            for share in self._shares
        )
        return self._call(method, {i: (own,) for i, own in enumerate(in_shares) if own})

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._call(method, dict.fromkeys(range(len(self._shares)), arguments))

    def _call(self, method: str, requests: dict[int, tuple[Any, ...]]) -> list[Any]:
        # They were stopped after a failure, and the trainer has been reset since.
        if not self._workers and method != "step" and self._stop_at_exit.alive:
            self._start()
        with self._stopping_on_failure():
            asked = [index for index in requests if index < self._n_workers]
            for index in asked:
                self._workers[index].send((method, requests[index]))
            own = []
            if self._own and self._n_workers in requests:
                own = [
                    worker_process.answer(self._own, self._board, self._shares[-1], method, requests[self._n_workers])
                ]
            return [self._workers[index].receive(self._timeout) for index in asked] + own

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Any:
        """The others' answers would otherwise be taken for those to a later call."""
        try:
            yield
        except BaseException:
            _stop(self._workers)
            raise

    def _join(self, observations: Sequence[Any]) -> Any:
        return map_space(lambda _, *parts: np.concatenate(parts), self.observation_space, *observations)


class _Worker:
    """A fresh interpreter: a fork of a process in which JAX runs can hang."""

    def __init__(self, index: int, memory: int) -> None:
        self._name = f"Environment worker {index}"
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker_process.__name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.PIPE,  # Never written to: its closing tells the worker that the trainer is dead.
                pass_fds=[theirs.fileno(), memory],
                # An environment that uses JAX must not take the accelerator's memory.
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
            )
        self._inbox = worker_process.Inbox(self.connection)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # A dead worker shows when its answer is awaited.
            self.connection.send(message)

    def receive(self, timeout: float | None) -> Any:
        try:
            if not self._inbox.wait(timeout):
                raise RunError(
                    f"{self._name} gave no answer in {timeout:g} seconds. "
                    "If the environment is only slow, raise worker_timeout_seconds."
                )
            is_result, answer = self.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_SECONDS_TO_CLOSE)
            raise RunError(
                f"{self._name} died with status {self.process.returncode}. Set n_workers=0 to debug the environment."
            ) from None
        if not is_result:
            raise answer if isinstance(answer, UsageError) else RunError(f"{self._name} failed:\n{redact_text(answer)}")
        return answer


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.send(("close", ()))
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(_SECONDS_TO_CLOSE)
        worker.process.kill()
        worker.process.communicate()
        worker.connection.close()
    workers.clear()
