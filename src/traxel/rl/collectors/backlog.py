"""Lines up the transitions of environments that each spend a step on every reset."""

from typing import Any

import jax
import numpy as np

from traxel.rl.envs.host.group import Mask
from traxel.rl.types import Rollout


class Backlog:
    """A queue for each environment, of the transitions that it has played ahead of the others.

    Args:
      n_envs: The number of queues.
      max_length: A queue that is longer after a `take` is dropped, and the last step that was taken becomes a cut.

    Attributes:
      lengths: Of each queue.
    """

    def __init__(self, n_envs: int, max_length: int) -> None:
        self._max_length = max_length
        self._ring: Rollout | None = None
        self._starts, self.lengths = np.zeros(n_envs, np.int64), np.zeros(n_envs, np.int64)

    def add(self, steps: Rollout, is_transition: Mask) -> None:
        needed = int(self.lengths.max()) + len(is_transition)
        if self._ring is None or len(self._ring.reward) < needed:
            waiting = steps if self._ring is None else self._first(len(self._ring.reward))
            self._ring = jax.tree.map(lambda leaf: np.resize(leaf, (2 * needed, *leaf.shape[1:])), waiting)
            self._starts[:] = 0
        assert self._ring is not None
        rows = (self._starts + self.lengths + is_transition.cumsum(axis=0) - 1) % len(self._ring.reward)
        times, envs = is_transition.nonzero()
        for stored, new in zip(jax.tree.leaves(self._ring), jax.tree.leaves(steps), strict=True):
            stored[rows[times, envs], envs] = new[times, envs]
        self.lengths += is_transition.sum(axis=0)

    def take(self, n_steps: int) -> Rollout:
        rollout = self._first(n_steps)
        self._starts += n_steps
        self.lengths -= n_steps
        is_dropped = self.lengths > self._max_length
        rollout.truncated[-1] |= is_dropped
        self.lengths[is_dropped] = 0
        return rollout

    def clear(self) -> None:
        self.lengths[:] = 0

    def _first(self, n_steps: int) -> Any:
        rows, envs = self._starts + np.arange(n_steps)[:, None], np.arange(len(self._starts))
        return jax.tree.map(lambda leaf: leaf[rows % len(leaf), envs], self._ring)
