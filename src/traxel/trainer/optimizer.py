"""Joins an Optax optimizer to a learning rate that follows the trainer's step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from traxel.errors import UsageError, summarize
from traxel.models.contract import Tree
from traxel.trainer.convolutions import with_quick_convolutions
from traxel.trainer.schedules import Scalar, Schedule, value_at


class Optimizer:
    """Any Optax optimizer, as pure functions.

    The rate and the clipping leave no trace in the slots, so either can change when a run resumes.

    Args:
      optimizer: A function from the learning rate to a transformation, such as `optax.adam`; or a
        finished transformation, which brings its own rate.
      learning_rate: A number or a schedule. None stands for `default_rate`.
      default_rate: The trainer's default.
      max_gradient_norm: If given, gradients are scaled down to this global norm.
      is_looped: Whether updates are made inside a compiled loop.
    """

    def __init__(
        self,
        optimizer: Any,
        learning_rate: float | Schedule | None,
        default_rate: float,
        max_gradient_norm: float | None = None,
        is_looped: bool = False,
    ) -> None:
        self._is_looped = is_looped
        self._max_gradient_norm = max_gradient_norm
        self._make: Callable[[Any], optax.GradientTransformation]
        self.learning_rate: float | Schedule | None
        if _is_transformation(optimizer):
            if learning_rate is not None:
                raise UsageError(
                    "The optimizer is already built with a rate of its own, so the learning rate would be "
                    "ignored. Set that to None, or pass the optimizer uncalled: optax.adam, not optax.adam(...)."
                )
            self._make, self.learning_rate = lambda rate: optimizer, None
        else:
            _check_factory(optimizer, default_rate)
            self._make = optimizer
            self.learning_rate = default_rate if learning_rate is None else learning_rate

    def init(self, weights: Tree) -> Tree:
        """Also traces an update, so that a bad argument of the optimizer shows before training."""
        step = jnp.zeros((), jnp.float32)
        try:
            slots = self._at(step).init(weights)
            jax.eval_shape(lambda: self.update(weights, slots, step, lambda _: (step, None)))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The optimizer cannot update this model ({summarize(error)}). Check its arguments."
            ) from error
        if callable(self.learning_rate) and not _has_injected_rate(slots) and self._starts_from_rate(weights):
            raise UsageError("This optimizer reads its learning rate only at the start. Give a number, not a schedule.")
        return slots

    def update(
        self, weights: Tree, slots: Tree, step: Scalar, loss_fn: Callable[[Tree], tuple[Scalar, Tree]]
    ) -> tuple[Tree, Tree, Tree, dict[str, Scalar]]:
        """Descends `loss_fn(weights) -> (loss, aux)` once. Returns weights, slots, aux and metrics."""
        differentiate = jax.value_and_grad(loss_fn, has_aux=True)
        (loss, aux), gradients = (with_quick_convolutions(differentiate) if self._is_looped else differentiate)(weights)
        norm = optax.tree.norm(gradients)
        if self._max_gradient_norm is not None:
            scale = self._max_gradient_norm / jnp.maximum(norm, self._max_gradient_norm)
            gradients = jax.tree.map(lambda gradient: gradient * scale.astype(gradient.dtype), gradients)
        if self.learning_rate is not None and _has_injected_rate(slots):
            slots = optax.tree.set(slots, learning_rate=value_at(self.learning_rate, step))
        # Line searches and Polyak steps need the loss itself; other optimizers ignore it.
        updates, slots = self._at(step).update(
            gradients, slots, weights, value=loss, grad=gradients, value_fn=lambda at: loss_fn(at)[0]
        )
        return optax.apply_updates(weights, updates), slots, aux, {"loss": loss, "gradients_l2": norm}

    def rate_metrics(self, step: Scalar) -> dict[str, Scalar]:
        if self.learning_rate is None:
            return {}
        return {"training/learning_rate": value_at(self.learning_rate, step)}

    def _at(self, step: Scalar) -> optax.GradientTransformationExtraArgs:
        rate = None if self.learning_rate is None else value_at(self.learning_rate, step)
        return optax.with_extra_args_support(self._make(rate))

    def _starts_from_rate(self, weights: Tree) -> bool:
        traced = jax.make_jaxpr(lambda rate: self._make(rate).init(weights))(1.0).jaxpr
        follow_rate = set(map(id, traced.invars))
        for equation in traced.eqns:
            if follow_rate.intersection(map(id, equation.invars)):
                follow_rate.update(map(id, equation.outvars))
        return bool(follow_rate.intersection(map(id, traced.outvars)))


def _has_injected_rate(slots: Tree) -> bool:
    """`optax.inject_hyperparams` keeps the rate in the slots, and ignores the one that it is rebuilt with."""
    paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(slots))
    return any(path.endswith(".hyperparams['learning_rate']") for path in paths)


def _is_transformation(candidate: Any) -> bool:
    return hasattr(candidate, "init") and hasattr(candidate, "update")


def _check_factory(optimizer: Any, rate: float) -> None:
    wanted = "optimizer must be an Optax optimizer such as optax.adam (in gin: @optax.adam)"
    try:
        built = optimizer(rate) if callable(optimizer) else None
    except TypeError as error:
        raise UsageError(f"{wanted}, but calling it with a learning rate fails ({summarize(error)}).") from error
    if not _is_transformation(built):
        raise UsageError(f"{wanted}, but is {optimizer!r}.")
