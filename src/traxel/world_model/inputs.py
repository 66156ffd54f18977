"""A world model's data: recorded episodes, episodes that are played for it, or series of numbers."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from traxel.errors import UsageError
from traxel.models.world.ranges import as_spaces
from traxel.rl.collectors.collector import CollectionSettings
from traxel.rl.collectors.factory import make_collector
from traxel.rl.datasets.dataset import Dataset
from traxel.rl.datasets.formats import open_dataset
from traxel.rl.datasets.played import Played, episodes_in
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.rl.networks.distributions import Distribution, distribution_for
from traxel.rl.replay.settings import DatasetLike
from traxel.rl.replay.transitions import Transitions, take
from traxel.rl.types import Action, Actor
from traxel.settings import checks, signatures
from traxel.settings.checks import Count, Fraction, Natural, PathLike, Settings
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, typed_as
from traxel.settings.memory import check_fits_in_memory
from traxel.supervised import Inputs
from traxel.supervised.data.batch import to_numbers
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner
from traxel.world_model.defaults import WorldModelData
from traxel.world_model.episodes import Episodes, Spaces

logger = logging.getLogger(__name__)

_DEFAULT_N_STEPS = 10_000
_LEAST_N_PARTS = 10


@dataclasses.dataclass(frozen=True)
class WindowSettings(Settings):
    """Training sequences.

    Attributes:
      window: The observations in one training sequence, and so the most that the model sees at once.
      batch_size: The sequences in one update.
      eval_fraction: The fraction of the episodes that is held out for evaluation. If there are too few episodes, parts
        of them are held out.
      seed: Chooses the held-out episodes, and any data that is generated. The run's own seed does not, so all seeds of
        a group share their data.
    """

    window: Annotated[int, checks.whole_number(2)] = 8
    batch_size: Count = 64
    eval_fraction: Fraction = 0.1
    seed: Natural = 0


@documented()
@typed_as(signatures.episode_inputs)
@flat_settings
def episode_inputs(
    dataset: PathLike | DatasetLike | None = None,
    env_name: Any = None,
    n_steps: int | None = None,
    env_kwargs: Any = None,
    *,
    cutting: WindowSettings,
) -> Inputs:
    """Returns the `Inputs` for training a world model, from a dataset or from random play in an environment.

    Args:
      dataset (path | dict | list[dict] | None): Logged episodes, in any form that offline RL takes.
      env_name (str | Callable | Env | None): The environment in which an untrained policy plays. Beside a dataset it
        only supplies the spaces.
      n_steps: How many steps to play. None means 10,000.
      env_kwargs (dict | None): Arguments for the environment.
    """
    if env_name is None and (dataset is None or env_kwargs is not None):
        raise UsageError("episode_inputs needs a dataset or an env_name, and env_kwargs needs an env_name. Give one.")
    if dataset is not None:
        if n_steps is not None:
            raise UsageError("n_steps would be ignored, because nothing is played beside a dataset. Set it to None.")
        opened = open_dataset(dataset)
        return _as_inputs(*_read(opened, env_name, env_kwargs), cutting, opened.has_terminal_observations)
    n_steps = checks.check_count("n_steps", _DEFAULT_N_STEPS if n_steps is None else n_steps)
    return _as_inputs(*_play(env_name, env_kwargs, n_steps, cutting.seed), cutting)


@documented()
@typed_as(signatures.series_inputs)
@flat_settings
def series_inputs(series: Any, *, cutting: WindowSettings) -> Inputs:
    """Returns the `Inputs` for training a `TimeSeriesModel`.

    Args:
      series (list[array]): Series of numbers, of any lengths.
    """
    episodes = []
    for number, each in enumerate(series):
        values = to_numbers(f"The values of series {number}", each)
        if values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all():
            raise UsageError(f"Series {number} must be two or more finite numbers. Give a list of such series.")
        episodes.append(Transitions(values, *[np.zeros(len(values), np.int32)] * 5))
    return _as_inputs((Box(-np.inf, np.inf, ()), Discrete(1)), episodes, cutting)


@documented()
@typed_as(signatures.sine_inputs)
@flat_settings
def sine_inputs(
    n_series: int = 10_000, min_period: float = 0.1, max_period: float = 10.0, *, cutting: WindowSettings
) -> Inputs:
    """Returns Trax's toy data for a `TimeSeriesModel`: sin((t - phase) / period), with a log-uniform period.

    Args:
      n_series: How many series to generate. Each is two windows long.
      min_period: The shortest period.
      max_period: The longest period.
    """
    rng, shape = np.random.default_rng(cutting.seed), (checks.check_count("n_series", n_series), 1)
    check_fits_in_memory(
        f"n_series={shape[0]:,} with window={cutting.window:,}", 16 * shape[0] * cutting.window, "Lower either."
    )
    shortest = checks.check_positive("min_period", min_period)
    periods = np.exp(
        rng.uniform(math.log(shortest), math.log(checks.number(shortest)("max_period", max_period)), shape)
    )
    series = np.sin(np.arange(2 * cutting.window) / periods - rng.uniform(0, 2 * np.pi, shape))
    return series_inputs(series, **dataclasses.asdict(cutting))


def _as_inputs(
    spaces: Spaces, episodes: Sequence[Transitions], cutting: WindowSettings, has_terminal_observations: bool = True
) -> Inputs:
    share, n_steps, unit = cutting.eval_fraction, _n_steps(episodes), "episodes"
    training, held_out = _split(episodes, cutting)
    if _n_steps(training) < (1 - share) * n_steps / 2:  # As when the task never ends.
        n_parts, unit = max(_LEAST_N_PARTS, math.ceil(1 / (1 - share))), "parts of episodes"
        training, held_out = _split([part for x in episodes for part in _cut(x, n_parts, cutting.window)], cutting)
    if not training:
        raise UsageError(
            f"With eval_fraction={share}, none of the data is left to train on. "
            f"Lower that, or give more than {n_steps} steps."
        )
    logger.info(
        "The data is %s steps in %s %s, with %s held out.",
        *(f"{n_steps:,}", f"{len(training + held_out):,}", unit, f"{len(held_out):,}"),
    )
    train_data, eval_data = (
        WorldModelData.of(Episodes.of(spaces, part, has_terminal_observations), cutting.window) if part else None
        for part in (training, held_out)
    )
    return Inputs(train_data, eval_data, cutting.batch_size)


def _split(episodes: Sequence[Transitions], cutting: WindowSettings) -> tuple[list[Transitions], list[Transitions]]:
    """Returns those to train on, and those to hold out."""
    n_held_out = math.ceil(cutting.eval_fraction * len(episodes))
    mixed = [episodes[index] for index in np.random.default_rng(cutting.seed).permutation(len(episodes))]
    return mixed[n_held_out:], mixed[:n_held_out]


def _n_steps(episodes: Sequence[Transitions]) -> int:
    return sum(episode.n_rows - 1 for episode in episodes)


def _cut(episode: Transitions, n_parts: int, window: int) -> list[Transitions]:
    """Each step lies in one part. There are fewer parts if they would be shorter than a window."""
    n_steps = _n_steps([episode])
    ends = np.linspace(0, n_steps, 1 + max(1, min(n_parts, n_steps // (window - 1))), dtype=int)
    return [take(episode, slice(start, end + 1)) for start, end in itertools.pairwise(ends)]


def _read(dataset: Dataset, env_name: Any, env_kwargs: Any) -> tuple[Spaces, list[Transitions]]:
    if env_name is not None:
        env = open_env(env_name, EnvSettings(n_envs=1, env_kwargs=env_kwargs))
        if isinstance(env, EnvGroup):
            env.close()
        dataset.adopt_spaces(env.observation_space, env.action_space)
    spaces = dataset.observation_space, dataset.action_space
    as_spaces(*spaces)  # It refuses those that no world model takes.
    episodes = list(episodes_in(piece for shard in range(len(dataset.shard_sizes)) for piece in dataset.read(shard)))
    actions = np.asarray(
        distribution_for(dataset.action_space).to_action(
            jnp.asarray(np.concatenate([each.action for each in episodes]))
        )
    )
    parts = np.split(actions, np.cumsum([episode.n_rows for episode in episodes])[:-1])
    return spaces, [episode._replace(action=part) for episode, part in zip(episodes, parts, strict=True)]


def _play(env_name: Any, env_kwargs: Any, n_steps: int, seed: int) -> tuple[Spaces, list[Transitions]]:
    env = open_env(env_name, EnvSettings(n_envs=1, env_kwargs=env_kwargs))
    try:
        spaces, distribution = (env.observation_space, env.action_space), distribution_for(env.action_space)
        seen, acted = (sum(leaf.nbytes for leaf in jax.tree.leaves(each.blank())) for each in as_spaces(*spaces))
        n_bytes = n_steps * (2 * seen + acted)
        check_fits_in_memory(f"Playing n_steps={n_steps:,}", n_bytes, "Lower n_steps.")
        collector = make_collector(
            env, _untrained(distribution), Devices(1), (n_steps, 1), CollectionSettings(max_resume_steps=0)
        )
        collector.start(seed)
        rollout, _ = collector.collect(Learner((), (), ()), 0, 0, Clock(np.float32(0)))
    finally:
        if isinstance(env, EnvGroup):
            env.close()
    played = Played(distribution, 1)
    played.add(jax.device_get(rollout), n_steps)
    return spaces, list(episodes_in(played.pieces))


def _untrained(distribution: Distribution) -> Actor:
    def act(weights: Any, state: Any, carry: Any, observations: Any, noise: Any) -> tuple[Action, Any]:
        sample = distribution.sample(jnp.zeros((1, distribution.n_outputs + distribution.n_shared)), noise)
        return Action(sample, distribution.to_action(sample)), carry

    return Actor(act, distribution.draw_noise)
