"""Gives each kind of environment its collector and its evaluator."""

import math

import jax

from traxel.errors import UsageError
from traxel.rl.batches import blank_observations
from traxel.rl.collectors.collector import CollectionSettings, Collector, Evaluator
from traxel.rl.collectors.compiled import CompiledCollector, CompiledEvaluator
from traxel.rl.collectors.host import HostCollector, HostEvaluator
from traxel.rl.collectors.spread import SpreadCollector
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.registry import MAX_N_ENVS
from traxel.rl.types import Actor
from traxel.settings.memory import check_fits_in_memory
from traxel.trainer.distributed.devices import Devices


def make_collector(
    env: CompiledEnv | EnvGroup,
    actor: Actor,
    devices: Devices,
    shape: tuple[int, int],
    settings: CollectionSettings,
    is_on_policy: bool = False,
    keeps_reset_steps: bool = False,
) -> Collector:
    """`shape` counts the environments of all hosts, and a group holds this host's."""
    _check_round_fits(env, devices, shape)
    if isinstance(env, CompiledEnv):
        return CompiledCollector(env, actor, devices, shape, settings)
    own = HostCollector(env, actor, devices, (shape[0], env.n_envs), settings, is_on_policy, keeps_reset_steps)
    return own if devices.n_hosts == 1 else SpreadCollector(own, devices, shape)


def make_evaluator(
    env: CompiledEnv | EnvGroup,
    actor: Actor,
    devices: Devices,
    n_episodes: int,
    step_cap: int | None,
    clip_rewards: bool,
) -> Evaluator:
    arguments = actor, devices, n_episodes, step_cap, clip_rewards
    if not isinstance(env, CompiledEnv):
        return HostEvaluator(env, *arguments)
    if n_episodes > MAX_N_ENVS:
        raise UsageError(
            f"A compiled environment plays its {n_episodes:,} episodes at once, and at most {MAX_N_ENVS:,} may be. "
            "Lower n_eval_episodes, or for a loaded policy n_episodes."
        )
    return CompiledEvaluator(env, *arguments)


def _check_round_fits(env: CompiledEnv | EnvGroup, devices: Devices, shape: tuple[int, int]) -> None:
    observation_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(blank_observations(env.observation_space, 1)))
    n_action_values = sum(leaf.size for leaf in jax.tree.leaves(blank_observations(env.action_space, 1)))
    # Two observations, then the action and the reward in 32 bits, and two flags.
    step_bytes = 2 * observation_bytes + 4 * (n_action_values + 1) + 2
    of_one_device = devices.bytes_of_each
    check_fits_in_memory(
        f"A rollout of {math.prod(shape):,} steps in n_envs={shape[1]:,} environments",
        math.prod(shape) * step_bytes,
        "Lower n_envs or n_interactions_per_epoch.",
        of_one_device and of_one_device * devices.count,
    )
