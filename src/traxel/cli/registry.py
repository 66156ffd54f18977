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


_SET_BY_TRAXEL = ("output_dir", "monitor", "loop")
_BUILDING_BLOCKS: dict[str, list[Any]] = {
    "traxel.models": list(STOCK_NETWORKS.values()),
    "traxel.rl": [rl.AWR, rl.BehaviorCloning, rl.DQN, rl.IQL, rl.PolicyBasedTrainer, rl.PPO, rl.SAC, rl.TD3],
    "traxel.supervised": _all_but(
        supervised, "TrainedModel", "TrainingStepCallback", "decoded_metric", "train", "whole_set_metric"
    ),
    "traxel.world_model": _all_but(world_model, "Prediction", "TrainedWorldModel"),
    "traxel.trainer": [
        trainer.Controlled,
        trainer.JSONLines,
        trainer.MLflow,
        trainer.Trainer,
        trainer.WandB,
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
            _register(configurable, module)
    for name in optax.__all__:
        if _is_optimizer_or_schedule(name):
            gin.external_configurable(getattr(optax, name), name, module="optax")
    return {"train": _register(supervised.train, "traxel.supervised"), "train_rl": _register(rl.train_rl, "traxel.rl")}


def _register(configurable: Any, module: str) -> Any:
    denied = [name for name in _SET_BY_TRAXEL if name in inspect.signature(configurable).parameters]
    return gin.external_configurable(configurable, module=module, denylist=denied or None)


def _is_optimizer_or_schedule(name: str) -> bool:
    function = vars(optax).get(name)  # Not getattr, which would reach the deprecated ones.
    if not inspect.isfunction(function) or name.startswith("scale_by"):
        return False
    first_parameter = next(iter(inspect.signature(function).parameters), "")
    return first_parameter.endswith("learning_rate") or name.endswith(("_schedule", "_decay"))
