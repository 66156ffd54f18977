"""The memory through which a trainer and its environment workers exchange each step."""

import math
import mmap
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from traxel.rl.batches import batch_dtype
from traxel.rl.spaces import Space, map_space

_ALIGNMENT = 64


class Board:
    """Arrays with a row for each environment, in a file without a name that every process maps."""

    def __init__(
        self, descriptor: int, observation_space: Space, action_space: Space, info_keys: Iterable[str], n_envs: int
    ) -> None:
        self._descriptor, self._n_envs, self._size = descriptor, n_envs, 0
        self.observation = map_space(lambda leaf: self._add(leaf.shape, batch_dtype(leaf)), observation_space)
        self.action = map_space(lambda leaf: self._add(leaf.shape, leaf.dtype), action_space)
        self.reward, self.success = self._add((), np.float64), self._add((), np.float64)
        self.extras = {key: self._add((), np.float64) for key in info_keys}
        self.terminated, self.truncated, self.lost_life = (self._add((), bool) for _ in range(3))

    def _add(self, shape: tuple[int, ...], dtype: Any) -> Any:
        start, count = self._size, self._n_envs * math.prod(shape)
        self._size += -(-count * np.dtype(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT
        if os.fstat(self._descriptor).st_size < self._size:
            os.ftruncate(self._descriptor, self._size)
        return np.frombuffer(mmap.mmap(self._descriptor, self._size), dtype, count, start).reshape(self._n_envs, *shape)
