"""Joins an Optax optimizer to a learning rate that follows the trainer's step."""

import fnmatch
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from traxel.errors import UsageError, suggest, summarize
from traxel.models.contract import Tree
from traxel.trainer.cpu_rewrites import rewritten_for_cpu
from traxel.trainer.named_arrays import leaves_by_name
from traxel.trainer.schedules import Clock, Moving, Scalar, is_constant, value_at

DEFAULT_LEARNING_RATE = 1e-3

Loss = Callable[[Tree], tuple[Scalar, Tree]]
"""Maps the weights to the loss, and whatever else was worked out on the way."""


class Optimizer:
    """Any Optax optimizer, as pure functions.

    The rate, the clipping and the freezing leave the slots' shapes alone, so each can change when a run resumes.

    Args:
      optimizer: A function from the learning rate to a transformation, such as `optax.adam`; or a
        finished transformation, which brings its own rate.
      learning_rate: A number or a schedule. None stands for `default_rate`.
      default_rate: The trainer's default.
      max_gradient_norm: If given, gradients are scaled down to this global norm.
      is_looped: Whether updates are made inside a compiled loop.
      frozen_weights: Name prefixes or patterns of the weights that stay as they are.
    """

    def __init__(
        self,
        optimizer: Any,
        learning_rate: Moving | None,
        default_rate: float,
        max_gradient_norm: float | None = None,
        is_looped: bool = False,
        frozen_weights: Sequence[str] = (),
    ) -> None:
        self._is_looped, self._frozen_weights = is_looped, frozen_weights
        self._max_gradient_norm = max_gradient_norm
        self._make: Callable[[Any], optax.GradientTransformation]
        self.learning_rate: Moving | None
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
        clock = Clock(jnp.zeros((), jnp.float32))
        self._check_frozen(list(leaves_by_name(weights)))
        try:
            slots = self._at(clock).init(weights)
            jax.eval_shape(lambda: self.update(weights, slots, clock, lambda _: (clock.step, None)))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The optimizer cannot update this model ({summarize(error)}). Check its arguments."
            ) from error
        if not is_constant(self.learning_rate) and not _has_injected_rate(slots) and self._starts_from_rate(weights):
            raise UsageError("This optimizer reads its learning rate only at the start. Give a number, not a schedule.")
        return slots

    def update(
        self,
        weights: Tree,
        slots: Tree,
        clock: Clock,
        loss_fn: Loss,
        differentiate: Callable[[Tree], Tree] | None = None,
    ) -> tuple[Tree, Tree, Tree, dict[str, Scalar]]:
        """Descends `loss_fn` once. Returns weights, slots, its second result, and metrics.

        `differentiate` stands in for `jax.value_and_grad(loss_fn, has_aux=True)`.
        """
        differentiate = differentiate or jax.value_and_grad(loss_fn, has_aux=True)
        (loss, aux), gradients = rewritten_for_cpu(differentiate, self._is_looped)(weights)
        gradients = self._where_frozen(optax.tree.zeros_like(gradients), gradients)
        norm = optax.tree.norm(gradients)
        if self._max_gradient_norm is not None:
            scale = self._max_gradient_norm / jnp.maximum(norm, self._max_gradient_norm)
            gradients = jax.tree.map(lambda gradient: gradient * scale.astype(gradient.dtype), gradients)
        if self.learning_rate is not None and _has_injected_rate(slots):
            slots = optax.tree.set(slots, learning_rate=value_at(self.learning_rate, clock))
        # Line searches and Polyak steps need the loss itself; other optimizers ignore it.
        updates, slots = self._at(clock).update(
            gradients, slots, weights, value=loss, grad=gradients, value_fn=lambda at: loss_fn(at)[0]
        )
        # Weight decay would move a frozen weight even without a gradient.
        weights = self._where_frozen(weights, optax.apply_updates(weights, updates))
        return weights, slots, aux, {"loss": loss, "gradients_l2": norm}

    def rate_metrics(self, clock: Clock) -> dict[str, Scalar]:
        if self.learning_rate is None:
            return {}
        return {"training/learning_rate": value_at(self.learning_rate, clock)}

    def _at(self, clock: Clock) -> optax.GradientTransformationExtraArgs:
        rate = None if self.learning_rate is None else value_at(self.learning_rate, clock)
        return optax.with_extra_args_support(self._make(rate))

    def _is_frozen(self, name: str) -> bool:
        return any(_covers(pattern, name) for pattern in self._frozen_weights)

    def _where_frozen(self, if_frozen: Tree, otherwise: Tree) -> Tree:
        pairs = zip(leaves_by_name(if_frozen).items(), jax.tree.leaves(otherwise), strict=True)
        leaves = [frozen if self._is_frozen(name) else other for (name, frozen), other in pairs]
        return jax.tree.unflatten(jax.tree.structure(otherwise), leaves)

    def _check_frozen(self, names: list[str]) -> None:
        for pattern in self._frozen_weights:
            if not any(_covers(pattern, name) for name in names):
                tops = sorted({name.partition("/")[0] for name in names})
                raise UsageError(
                    f"frozen_weights names {pattern!r}, which matches no weight. "
                    f"The names start with: {', '.join(tops)}.{suggest(pattern, [*tops, *names])}"
                )
        if names and all(map(self._is_frozen, names)):
            raise UsageError("frozen_weights covers every weight, so nothing would be learned. Name fewer.")

    def _starts_from_rate(self, weights: Tree) -> bool:
        traced = jax.make_jaxpr(lambda rate: self._make(rate).init(weights))(1.0).jaxpr
        follow_rate = set(map(id, traced.invars))
        for equation in traced.eqns:
            if follow_rate.intersection(map(id, equation.invars)):
                follow_rate.update(map(id, equation.outvars))
        return bool(follow_rate.intersection(map(id, traced.outvars)))


def _covers(pattern: str, name: str) -> bool:
    """A prefix covers whole parts of a name: `dense_1` does not match `dense_10/kernel`."""
    return fnmatch.fnmatchcase(f"{name}/", f"{pattern.strip('/')}/*")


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
