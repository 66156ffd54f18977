"""Finds the JAX port that can run in place of a Gymnasium environment."""

from typing import Any

from traxel.rl.envs.host import catch
from traxel.rl.envs.jax.catch import Catch
from traxel.rl.envs.jax.classic_control import Acrobot, CartPole, MountainCar, MountainCarContinuous, Pendulum
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.jax.originals import is_original

_PORTS: dict[str, type[CompiledEnv]] = {
    "gymnasium.envs.classic_control.acrobot:AcrobotEnv": Acrobot,
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv": CartPole,
    "gymnasium.envs.classic_control.continuous_mountain_car:Continuous_MountainCarEnv": MountainCarContinuous,
    "gymnasium.envs.classic_control.mountain_car:MountainCarEnv": MountainCar,
    "gymnasium.envs.classic_control.pendulum:PendulumEnv": Pendulum,
    catch.ENTRY_POINT: Catch,
}
PORT_NAMES = ", ".join(port.__name__ for port in _PORTS.values())


def is_port(env: CompiledEnv) -> bool:
    return type(env) in _PORTS.values()


def find_port(env: Any) -> CompiledEnv | None:
    """Goes by entry point and not by id, so that an id registered anew never gets the wrong port."""
    spec = env.spec
    if spec.entry_point not in _PORTS or spec.kwargs or spec.additional_wrappers:
        return None
    if not is_original(type(env.unwrapped), spec.entry_point):
        return None
    port = _PORTS[spec.entry_point]()
    port.max_episode_steps = spec.max_episode_steps
    return port
