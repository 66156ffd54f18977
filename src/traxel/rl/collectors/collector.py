"""What a trainer asks of a collector and of an evaluator, whichever kind of environment they hide."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt

from traxel._xla.options import small_network_options, tiny_network_options
from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl.collectors.packing import Packed
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.types import EpisodeTotals, Rollout
from traxel.seeds import KeyData, derive_key
from traxel.settings.checks import Flag, Natural, OptionalCount, OptionalPath, Settings
from traxel.trainer.distributed.compiled import Compiled
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import NamedArrays, under
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner

_MOST_TINY_WEIGHTS = 1 << 13
_MOST_TINY_ROUND_STEPS = 32

Consume = Callable[[Learner, Tree, Rollout, EpisodeTotals, KeyData, Clock], tuple[Learner, Tree, Tree]]
"""A pure `(learner, replay, rollout, totals, key, clock) -> (learner, replay, report)`. Reports lead with an axis."""

RunEpoch = Callable[[Learner, Tree, int, Clock], tuple[Learner, Tree, list[Tree]]]
"""`(learner, replay, epoch, clock) -> (learner, replay, reports)`. It uses up the learner and replay that it is given.
The reports may still be on their way, and are to be joined along their first axis."""


@dataclasses.dataclass(frozen=True)
class CollectionSettings(Settings):
    """Collecting experience.

    Attributes:
      n_interactions_per_epoch: The environment steps in an epoch, summed over all environments. None means about 1,000,
        in whole rounds.
      max_timestep: Truncates a training episode at this length, as a time limit would.
      clip_rewards: Clips the rewards that the algorithm sees to ±1. Reported returns stay raw.
      end_on_life_loss: Treats each fall of `info['lives']` as a termination for learning. Reported returns are whole
        games.
      max_resume_steps: The longest episode of a Gymnasium environment that a resume replays. A longer one starts anew,
        and the resume is then inexact.
      trajectory_dump_dir: A folder to which the run, at its end, writes all that it played as a Minari dataset.
      async_mode: Steps Gymnasium environments while the learner updates, with a policy that is one epoch old.
    """

    n_interactions_per_epoch: OptionalCount = None
    max_timestep: OptionalCount = None
    clip_rewards: Flag = False
    end_on_life_loss: Flag = False
    max_resume_steps: Natural = 30_000
    trajectory_dump_dir: OptionalPath = None
    async_mode: Flag = False


class Collector(abc.ABC):
    """Plays training episodes. The n-th episode of environment i is seeded by (seed, i, n).

    An epoch is one or more rounds, each of which gives a rollout of `shape`, [time, env].
    """

    seed: int

    def __init__(self, devices: Devices, shape: tuple[int, int]) -> None:
        self.devices, self.shape = devices, shape

    @abc.abstractmethod
    def start(self, seed: int, first_episode: int = 0, statistics: Statistics | None = None) -> None:
        """Begins a new episode in every environment, as it was made. Wrappers start from `statistics`."""

    @abc.abstractmethod
    def restart(self, seed: int, saved: NamedArrays, statistics: Statistics | None = None) -> None:
        """Begins the episodes after those of a `state` of other environments, and tells these what those were told."""

    @abc.abstractmethod
    def resume(self, seed: int, saved: NamedArrays) -> str | None:
        """Goes back to a saved `state`. Where that fails it begins new episodes, and returns the reason."""

    @abc.abstractmethod
    def state(self) -> Tree:
        """Returns arrays, among them `episode`: each environment's count of episodes so far."""

    @abc.abstractmethod
    def collect(self, learner: Learner, epoch: int, round_index: int, clock: Clock) -> tuple[Rollout, EpisodeTotals]:
        """Plays one round. Those of an epoch come in order."""

    @abc.abstractmethod
    def first_observations(self, seed: int, n: int) -> Tree:
        """Returns those of n resets, on the host. It takes no step, and comes before `start` or `resume`."""

    @abc.abstractmethod
    def call_envs(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns each environment's answer, or its attribute of that name. What a call changes is part of `state`."""

    @abc.abstractmethod
    def offered_mask(self) -> str | None:
        """Says where the environments, which have started, give an action mask."""

    def statistics(self) -> Statistics:
        """Returns those of the normalizing wrappers, pooled over the environments."""
        return {}

    def deferred_check(self) -> Callable[[], None]:
        """Returns a function that waits for the rounds so far, and raises what compiled code could not."""
        return lambda: None

    def take_timings(self) -> dict[str, float]:
        """Returns the seconds by tag since the last call."""
        return {}

    def epoch_runner(self, consume: Consume, n_rounds: int) -> RunEpoch:
        """Returns a function that collects each round and hands it to `consume`."""

        def unpack_and_consume(learner: Learner, replay: Tree, packed: Packed) -> Tree:
            rollout, key, numbers, factors = packed.unpack()
            totals = EpisodeTotals(numbers[1], numbers[2], numbers[3], numbers[4:])
            return consume(learner, replay, rollout, totals, key, Clock(numbers[0], factors))

        compiled_for = self._compiler(unpack_and_consume, donate_argnums=(0, 1))

        def run_epoch(learner: Learner, replay: Tree, epoch: int, clock: Clock) -> tuple[Learner, Tree, list[Tree]]:
            compiled, reports = compiled_for(learner), []
            for index, key in enumerate(round_keys(self.seed, "learning", epoch, n_rounds)):
                rollout, totals = self.collect(learner, epoch, index, clock)
                numbers = np.array([clock.step, *totals[:3], *totals.info.tolist()], np.float32)
                learner, replay, report = compiled(learner, replay, Packed.of((rollout, key, numbers, clock.factors)))
                reports.append(report)
                clock = clock.after(self.shape[0] * self.shape[1])
            return learner, replay, reports

        return run_epoch

    def _compiler(self, function: Callable[..., Tree], **options: Any) -> Callable[[Learner], Compiled]:
        """How a round is best compiled depends on the learner's size, which shows only once there is one."""

        @functools.cache
        def compiled(n_weights: int) -> Compiled:
            is_tiny = n_weights <= _MOST_TINY_WEIGHTS and math.prod(self.shape) <= _MOST_TINY_ROUND_STEPS
            choice = tiny_network_options() if is_tiny else small_network_options()
            return self.devices.jit(function, compiler_options=choice, **options)

        return lambda learner: compiled(sum(leaf.size for leaf in jax.tree.leaves(learner.weights)))


def next_episode(saved: NamedArrays) -> int:
    """Returns a count that no environment of a saved state has reached."""
    return int(saved["episode"].max()) + 1


def of_first_host(saved: NamedArrays) -> NamedArrays:
    return under("hosts/0", saved) or saved


def calls_lost_error() -> UsageError:
    return UsageError(
        "call_envs has changed this run's environments, and that cannot pass between compiled ones and Gymnasium's. "
        "Keep the environment and env_backend as they were, or start a new run with init_checkpoint."
    )


def round_keys(seed: int, purpose: str, epoch: int, n_rounds: int) -> KeyData:
    """Returns a key for each round: the epoch's own, counted up."""
    return derive_key(seed, purpose, epoch)[None] + np.arange(n_rounds, dtype=np.uint32)[:, None]


class Episodes(NamedTuple):
    """One entry for each episode played. One with an observation that is not finite has a raw return of NaN.

    `is_cut` marks those that the step cap ended, and not the environment. `tallies` is [episode, column, 2].
    """

    raw_return: npt.NDArray[np.floating[Any]]
    processed_return: npt.NDArray[np.floating[Any]]
    length: npt.NDArray[np.integer[Any]]
    is_cut: npt.NDArray[np.bool_]
    tallies: npt.NDArray[np.floating[Any]]


class Evaluator(abc.ABC):
    """Plays a fixed set of episodes to their ends, so that short ones count no more than long ones."""

    @abc.abstractmethod
    def play(self, learner: Learner, seed: int, temperature: float) -> Episodes: ...
