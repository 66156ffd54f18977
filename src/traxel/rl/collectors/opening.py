"""Gives each kind of environment its collector and its evaluator."""

from traxel.rl.algorithms.contract import Actor
from traxel.rl.collectors.compiled import CompiledCollector, CompiledEvaluator
from traxel.rl.collectors.contract import CollectionSettings, Collector, Evaluator
from traxel.rl.collectors.host import HostCollector, HostEvaluator
from traxel.rl.collectors.spread import SpreadCollector
from traxel.rl.envs.compiled import CompiledEnv
from traxel.rl.envs.group import EnvGroup
from traxel.trainer.devices import Devices


def make_collector(
    env: CompiledEnv | EnvGroup, actor: Actor, devices: Devices, shape: tuple[int, int], settings: CollectionSettings
) -> Collector:
    """`shape` counts the environments of all hosts, and a group holds this host's."""
    if isinstance(env, CompiledEnv):
        return CompiledCollector(env, actor, devices, shape, settings)
    own = HostCollector(env, actor, devices, (shape[0], env.n_envs), settings)
    return own if devices.n_hosts == 1 else SpreadCollector(own, devices, shape)


def make_evaluator(
    env: CompiledEnv | EnvGroup, actor: Actor, devices: Devices, n_episodes: int, step_cap: int, clip_rewards: bool
) -> Evaluator:
    arguments = actor, devices, n_episodes, step_cap, clip_rewards
    return CompiledEvaluator(env, *arguments) if isinstance(env, CompiledEnv) else HostEvaluator(env, *arguments)
