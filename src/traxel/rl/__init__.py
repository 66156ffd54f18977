"""Reinforcement learning: trainers, environments and policies."""

from typing import TYPE_CHECKING

from traxel._lazy import lazy_exports

if TYPE_CHECKING:
    from traxel.rl.algorithms.awr.trainer import AWR
    from traxel.rl.algorithms.cloning.trainer import BehaviorCloning
    from traxel.rl.algorithms.dqn.trainer import DQN
    from traxel.rl.algorithms.iql.trainer import IQL
    from traxel.rl.algorithms.ppo.trainer import PPO
    from traxel.rl.algorithms.sac.trainer import SAC
    from traxel.rl.algorithms.td3.trainer import TD3
    from traxel.rl.envs.jax.compiled import CompiledEnv, EnvStep
    from traxel.rl.evaluation.playing import Score
    from traxel.rl.policy import Policy
    from traxel.rl.trainer import PolicyBasedTrainer
    from traxel.rl.training import train_rl

__all__ = [
    "AWR",
    "DQN",
    "IQL",
    "PPO",
    "SAC",
    "TD3",
    "BehaviorCloning",
    "CompiledEnv",
    "EnvStep",
    "Policy",
    "PolicyBasedTrainer",
    "Score",
    "train_rl",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "AWR": "algorithms.awr.trainer",
        "DQN": "algorithms.dqn.trainer",
        "IQL": "algorithms.iql.trainer",
        "PPO": "algorithms.ppo.trainer",
        "SAC": "algorithms.sac.trainer",
        "TD3": "algorithms.td3.trainer",
        "BehaviorCloning": "algorithms.cloning.trainer",
        "CompiledEnv": "envs.jax.compiled",
        "EnvStep": "envs.jax.compiled",
        "Policy": "policy",
        "PolicyBasedTrainer": "trainer",
        "Score": "evaluation.playing",
        "train_rl": "training",
    },
)


def __dir__() -> list[str]:
    return __all__
