"""Writes a loaded policy's episodes as a dataset, with the collectors that training uses."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from traxel.rl.batches import finite_rows
from traxel.rl.collectors.collector import CollectionSettings
from traxel.rl.collectors.factory import make_collector
from traxel.rl.datasets.minari_writing import check_destination, write_minari
from traxel.rl.datasets.played import Played, episodes_in
from traxel.rl.envs.registry import open_env, stored_env, time_limit
from traxel.rl.evaluation.playing import PlaySettings, Score, as_in_training, check_return, choose_env, score_of
from traxel.rl.networks.exported import LoadedNetwork
from traxel.rl.replay.transitions import Transitions
from traxel.seeds import derive_seed
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner

_RECORDED_ROUND = 64


def record_episodes(
    network: LoadedNetwork,
    learner: Learner,
    checkpoint: Checkpoint,
    env: Any,
    settings: PlaySettings,
    to: Path,
    overwrite: bool,
) -> Score:
    check_destination(to, overwrite=overwrite)
    env, env_settings = choose_env(env, checkpoint, settings)
    opened, actor, devices = open_env(env, env_settings, default_n_envs=1), network.actor(), Devices(1)
    n_envs = getattr(opened, "n_envs", 1)
    returns: list[float] = []
    lengths: list[int] = []
    cuts: list[bool] = []

    def explore(key: Any, clock: Clock) -> Any:
        return (settings.temperature or 0.0) * actor.draw_noise(key, clock.step.shape)

    def pieces() -> Iterator[Transitions]:
        shape, weights = (_RECORDED_ROUND, n_envs), devices.place(learner)
        collector = make_collector(
            opened, actor._replace(explore=explore), devices, shape, CollectionSettings(max_timestep=step_cap)
        )
        collector.start(derive_seed(settings.seed, "recording"))
        played = Played(network.distribution, n_envs)
        for index in itertools.count():
            played.add(jax.device_get(collector.collect(weights, index, 0, Clock(np.float32(0)))[0]), _RECORDED_ROUND)
            yield played.pieces.pop()

    def noted(episode: Transitions) -> Transitions:
        is_finite = finite_rows(network.observation_space, episode.observation).all()
        returns.append(float(episode.reward.sum(dtype=np.float64)) if is_finite else np.nan)
        lengths.append(len(episode.reward) - 1)
        cuts.append(lengths[-1] == step_cap != time_limit(opened) and not episode.terminated[-1])
        check_return(len(returns) - 1, returns[-1])
        return episode

    with as_in_training(opened, network, checkpoint, settings) as step_cap:
        if getattr(opened, "resets_itself", False):
            # Its episodes cannot be cut, so only a cap that was asked for is an error.
            step_cap = settings.max_timestep
        episodes = map(noted, itertools.islice(episodes_in(pieces()), settings.n_episodes))
        write_minari(
            to,
            episodes,
            (opened.observation_space, opened.action_space),
            stored_env(env, env_settings),
            overwrite=overwrite,
        )
    return score_of(returns, lengths, env, sum(cuts))
