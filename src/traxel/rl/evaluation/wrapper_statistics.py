"""Lets a policy see an environment through the statistics that training's normalizing wrappers had."""

import contextlib

from traxel.errors import UsageError
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.host.wrappers import OBSERVATION_MEAN, Statistics
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint


def statistics_of(checkpoint: Checkpoint) -> Statistics:
    """Returns those of training's normalizing wrappers, at the step of a checkpoint or snapshot."""
    return checkpoint.network_spec.get("wrapper_statistics", {})


def normalized_shape(env: CompiledEnv | EnvGroup) -> tuple[int, ...] | None:
    """Returns the shape of what the environment's `NormalizeObservation` wrappers see, if it has any."""
    of_each = {} if isinstance(env, CompiledEnv) else env.get_statistics()
    return next((each[OBSERVATION_MEAN].shape for each in of_each.values() if OBSERVATION_MEAN in each), None)


def check_can_normalize(env: CompiledEnv | EnvGroup, name: str, statistics: Statistics) -> None:
    """Refuses an environment that would show a policy raw observations, where training showed it normalized ones."""
    if OBSERVATION_MEAN in statistics and normalized_shape(env) != statistics[OBSERVATION_MEAN].shape:
        raise UsageError(
            f"{name} lacks the NormalizeObservation wrapper through which the policy is trained. Wrap it alike, "
            "and Traxel gives the wrapper training's statistics."
        )


def normalizing_by(
    env: CompiledEnv | EnvGroup | None, statistics: Statistics
) -> contextlib.AbstractContextManager[None]:
    return env.normalizing_by(statistics) if isinstance(env, EnvGroup) and statistics else contextlib.nullcontext()
