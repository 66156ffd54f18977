"""A trainer's replay buffer, as a user reads it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl import masks
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.networks.memory import StepWindow
from traxel.rl.replay.replay import Batch
from traxel.rl.replay.ring import ReplayState
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay.transitions import take
from traxel.seeds import KeyData, derive_key
from traxel.settings import checks
from traxel.trainer.distributed import hosts
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.schedules.scheduled import Clock

_N_TRIES = 100


class ReplayReader:
    """Gives NumPy copies of what the buffer holds now, and never changes training. On several hosts, all must ask."""

    def __init__(
        self, store: ReplayStore, network: PolicyNetwork, devices: Devices, clock: Callable[[], Clock]
    ) -> None:
        self._store, self._space, self._clock = store, network.observation_space, clock
        self._to_action = jax.jit(network.distribution.to_action)
        self._sampler = functools.cache(lambda n: devices.jit(functools.partial(self._sample_purely, n)))

    @property
    def capacity(self) -> int:
        return self._store.ring.capacity

    @property
    def size(self) -> int:
        """In observations, as `replay_capacity` is: one for each step, and one more for each episode."""
        return len(self._store.span())

    @property
    def state(self) -> Tree:
        """That of a `Replay` of your own."""
        return jax.tree.map(lambda leaf: leaf.copy(), hosts.fetch(self._store.replay.own))

    def transitions(self, n_latest: int | None = None) -> dict[str, Any]:
        """Returns all single steps as they are stored, or the latest, under D4RL's names.

        Each episode's steps lie together and in order. The last of one that has not ended is marked as a timeout.
        """
        span, n_latest = self._store.span(), checks.optional(checks.check_count)("n_latest", n_latest)
        # At most every second row begins an episode.
        rows = np.arange(max(span.start, span.stop - 2 * n_latest) if n_latest else span.start, span.stop)
        held = self._store.transitions_at(rows)
        places = np.flatnonzero(held.is_step & (rows - held.previous_offset >= span.start))[-(n_latest or len(rows)) :]
        steps, rows = take(held, places), rows[places]
        episodes = _first_steps(rows, rows - steps.previous_offset)
        order = np.argsort(episodes, kind="stable")
        steps, rows, is_last = take(steps, order), rows[order], np.diff(episodes[order], append=-1) != 0
        before = self._store.transitions_at(rows - steps.previous_offset).observation
        ends = {"terminals": steps.terminated, "timeouts": is_last & ~steps.terminated}
        return self._named(before, steps.action, steps.reward, steps.observation) | ends

    def sample(self, n: int, seed: int | None = None) -> dict[str, Any]:
        """Returns n transitions as the algorithm would get them, with `discounts`, `weights` and `indices`."""
        n, seed = checks.check_count("n", n), checks.optional(checks.check_natural)("seed", seed)
        seed = int(np.random.default_rng().integers(1 << 31)) if seed is None else seed
        parts: list[Batch] = []
        for attempt in range(_N_TRIES if self.size else 0):
            batch = hosts.fetch(
                self._sampler(n)(self._store.replay, derive_key(seed, "sample", attempt), self._clock())
            )
            parts.append(take(batch, batch.is_whole))
            if sum(len(part.reward) for part in parts) >= n:
                break
        else:
            raise UsageError("The replay buffer gives too few transitions to sample. Ask again when it holds more.")
        batch = jax.tree.map(lambda *leaves: np.concatenate(leaves)[:n], *parts)
        before, after = (
            each.observations if isinstance(each, StepWindow) else each
            for each in (batch.observation, batch.next_observation)
        )
        others = {"discounts": batch.discount, "weights": batch.weight, "indices": batch.indices}
        return self._named(before, batch.action, batch.reward, after) | others

    def _sample_purely(self, n: int, contents: ReplayState, key: KeyData, clock: Clock) -> Batch:
        return self._store.binding.bind(contents).sample(as_key(key), n, clock)

    def _named(self, before: Tree, samples: Any, rewards: Any, after: Tree) -> dict[str, Any]:
        (before, mask), (after, next_mask) = masks.split(self._space, before), masks.split(self._space, after)
        # Few lengths, so few programs.
        padded = np.resize(samples, (1 << len(samples).bit_length(), *samples.shape[1:]))
        actions = jax.tree.map(lambda leaf: np.array(leaf)[: len(samples)], self._to_action(padded))
        named = {"observations": before, "actions": actions, "rewards": rewards, "next_observations": after}
        return named if mask is None else named | {"action_masks": mask != 0, "next_action_masks": next_mask != 0}


def _first_steps(rows: Any, previous_rows: Any) -> Any:
    """Returns for each of some steps, in order of their rows, the place of the first of them in its episode."""
    places = np.searchsorted(rows, previous_rows)
    first = np.where(rows[places] == previous_rows, places, np.arange(len(rows)))
    while (first[first] != first).any():
        first = first[first]
    return first
