"""A world model's loss and its parts. The targets are the reward and the termination that came with each step."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float

from traxel.errors import UsageError
from traxel.models.world.own.protocol import PROTOCOL
from traxel.settings.documentation import documented
from traxel.supervised import binary_cross_entropy

Outputs = Mapping[str, Array]
Targets = Float[Array, "batch time columns"]
"""Data with stand-ins for terminal observations has a third column, which marks them."""
PerStep = Float[Array, "batch time"]

_ARGUMENTS = """
Args:
  outputs (dict): What a world model returns for a batch of sequences.
  targets (dict): The true steps of those sequences, as `episode_inputs` gives them.
"""


@documented(_ARGUMENTS)
def world_model_loss(outputs: Outputs, targets: Targets) -> PerStep:
    """The default loss of a world model: the sum of the observation, reward and termination losses.

    A time series has only the first.
    """
    loss = observation_loss(outputs, targets)
    if "reward" not in outputs:
        return loss
    return loss + (reward_loss(outputs, targets) + termination_loss(outputs, targets)).at[:, 0].set(0)


@documented(_ARGUMENTS)
def observation_loss(outputs: Outputs, targets: Targets) -> PerStep:
    """The symbols' cross-entropy by significance; or the squared error of the change, in units of the usual change."""
    loss = _part(outputs, "observation_loss")
    return jnp.where(targets[..., 2:].any(axis=2), 0, loss) if "reward" in outputs else loss


@documented(_ARGUMENTS)
def reward_loss(outputs: Outputs, targets: Targets) -> PerStep:
    """The squared error of the predicted reward, in standard deviations of the reward."""
    errors = (_by_member(outputs, "reward") - targets[..., :1]) / _by_member(outputs, "reward_scale")
    return jnp.square(errors).mean(axis=2)


@documented(_ARGUMENTS)
def termination_loss(outputs: Outputs, targets: Targets) -> PerStep:
    """The binary cross-entropy of the predicted termination."""
    logits = _by_member(outputs, "termination_logit")
    return binary_cross_entropy(logits, jnp.broadcast_to(targets[..., 1:2], logits.shape)).mean(axis=2)


@documented(_ARGUMENTS)
def disagreement(outputs: Outputs, targets: Targets) -> PerStep:
    """The standard deviation between an ensemble's members, in units of the usual change. It is no part of the loss."""
    if isinstance(outputs, Mapping) and "disagreement" not in outputs:
        raise UsageError("Only an ensemble has a disagreement. Set n_members to 2 or more, or leave this metric out.")
    return _part(outputs, "disagreement")


# A window does not hold the step that led to its first observation.
for _metric in (observation_loss, reward_loss, termination_loss, disagreement):
    _metric.reweigh = lambda weights: weights.at[:, 0].set(0)  # type: ignore[attr-defined]


def _by_member(outputs: Outputs, name: str) -> Float[Array, "batch time members"]:
    return jnp.atleast_3d(_part(outputs, name))


def _part(outputs: Outputs, name: str) -> PerStep:
    if not isinstance(outputs, Mapping) or name not in outputs:
        given = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else "no dict"
        raise UsageError(f"The model gives {given}, and this loss needs a world model's {name}. {PROTOCOL}")
    return outputs[name]
