"""Gives the library's classes and functions their gin names. The originals stay untouched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import gin
import optax

from traxel import rl, supervised, trainer, world_model
from traxel.inference.network_specs import STOCK_NETWORKS


def _all_but(package: Any, *names: str) -> list[Any]:
    return [getattr(package, name) for name in package.__all__ if name not in names]


_SET_BY_THE_BINARY = ["output_dir", "monitor"]
_BUILDING_BLOCKS: dict[str, list[Any]] = {
    "traxel.models": list(STOCK_NETWORKS.values()),
    "traxel.supervised": _all_but(supervised, "Loop", "TrainedModel", "TrainingStepCallback", "train"),
    "traxel.world_model": _all_but(world_model, "Prediction", "SimPLe", "TrainedWorldModel"),
    "traxel.trainer": [
        trainer.Controlled,
        trainer.cosine_decay,
        trainer.linear_decay,
        trainer.multifactor,
        trainer.reduce_on_plateau,
        trainer.warmup,
        trainer.warmup_and_rsqrt_decay,
    ],
}


@functools.cache
def register_all() -> dict[str, Callable[..., Any]]:
    """Returns what each command runs, by its gin name."""
    for module, configurables in _BUILDING_BLOCKS.items():
        for configurable in configurables:
            is_callback = "loop" in inspect.signature(configurable).parameters
            gin.external_configurable(configurable, module=module, denylist=["loop"] if is_callback else None)
    for name in optax.__all__:
        if _is_optimizer_or_schedule(name):
            gin.external_configurable(getattr(optax, name), name, module="optax")
    for trainer_class in (rl.AWR, rl.BehaviorCloning, rl.DQN, rl.PPO):
        gin.external_configurable(trainer_class, module="traxel.rl", denylist=_SET_BY_THE_BINARY)
    gin.external_configurable(world_model.SimPLe, module="traxel.world_model", denylist=_SET_BY_THE_BINARY)
    return {
        "train": gin.external_configurable(supervised.train, module="traxel.supervised", denylist=_SET_BY_THE_BINARY),
        "train_rl": gin.external_configurable(rl.train_rl, module="traxel.rl", denylist=_SET_BY_THE_BINARY),
    }


def _is_optimizer_or_schedule(name: str) -> bool:
    function = vars(optax).get(name)  # Not getattr, which would reach the deprecated ones.
    if not inspect.isfunction(function) or name.startswith("scale_by"):
        return False
    first_parameter = next(iter(inspect.signature(function).parameters), "")
    return first_parameter.endswith("learning_rate") or name.endswith(("_schedule", "_decay"))
