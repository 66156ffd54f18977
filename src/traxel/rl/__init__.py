"""Reinforcement learning: trainers, environments and policies."""

from typing import TYPE_CHECKING

from traxel._lazy import lazy_exports

if TYPE_CHECKING:
    from traxel.rl.awr import AWR
    from traxel.rl.cloning import BehaviorCloning
    from traxel.rl.dqn import DQN
    from traxel.rl.envs.compiled import CompiledEnv, EnvStep
    from traxel.rl.playing import Score
    from traxel.rl.policy import Policy
    from traxel.rl.policy_based_trainer import PolicyBasedTrainer
    from traxel.rl.ppo import PPO
    from traxel.rl.training import train_rl

__all__ = [
    "AWR",
    "DQN",
    "PPO",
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
        "AWR": "awr",
        "DQN": "dqn",
        "PPO": "ppo",
        "BehaviorCloning": "cloning",
        "CompiledEnv": "envs.compiled",
        "EnvStep": "envs.compiled",
        "Policy": "policy",
        "PolicyBasedTrainer": "policy_based_trainer",
        "Score": "playing",
        "train_rl": "training",
    },
)


def __dir__() -> list[str]:
    return __all__
