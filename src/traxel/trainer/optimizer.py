"""Joins an Optax optimizer to a learning rate that follows the trainer's step."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from traxel import capture
from traxel._xla.cpu_rewrites import rewritten_for_cpu
from traxel.errors import UsageError, suggest, summarize
from traxel.models.model import Tree
from traxel.models.names import covered, is_chosen, names_of, places_of
from traxel.trainer.named_arrays import leaves_by_name
from traxel.trainer.optax_forms import as_factory
from traxel.trainer.schedules.scheduled import Clock, Scalar, ScheduledValue, is_constant, value_at
from traxel.trainer.tracking.stock_metrics import LEARNING_RATE

DEFAULT_LEARNING_RATE = 1e-3
_MOST_JOINED = 1 << 13

Loss = Callable[[Tree], tuple[Scalar, Tree]]
"""Maps the weights to the loss, and whatever else was worked out on the way."""


class Optimizer:
    """Any Optax optimizer, as pure functions.

    The rate, the clipping and the freezing leave the slots' shapes alone, so each can change when a run resumes.

    Args:
      optimizer: A function from the learning rate to a transformation, such as `optax.adam`; or a
        finished transformation, or a `functools.partial` with a `learning_rate`, which bring their own rate.
      learning_rate: A number or a schedule. None stands for `default_rate`.
      default_rate: The trainer's default.
      max_gradient_norm: If given, gradients are scaled down to this global norm.
      is_looped: Whether updates are made inside a compiled loop.
      frozen_weights: Name prefixes or patterns of the weights that stay as they are.
    """

    def __init__(
        self,
        optimizer: Any,
        learning_rate: ScheduledValue | None,
        default_rate: float,
        max_gradient_norm: float | None = None,
        is_looped: bool = False,
        frozen_weights: Sequence[str] = (),
    ) -> None:
        self._is_looped, self.frozen_weights = is_looped, frozen_weights
        self._max_gradient_norm = max_gradient_norm
        self._make, self.learning_rate = as_factory(optimizer, learning_rate, default_rate)

    def freezing(self, *patterns: str) -> Self:
        """Returns a copy that leaves these weights alone too."""
        changed = copy.copy(self)
        changed.frozen_weights = (*self.frozen_weights, *patterns)
        return changed

    def init(self, weights: Tree, model_state: Tree = ()) -> Tree:
        """Also traces an update, so that a bad argument of the optimizer shows before training."""
        clock = Clock(jnp.zeros((), jnp.float32))
        self._check_frozen(names_of(weights), names_of(model_state))
        try:
            slots = self._at(clock).init(weights)
            jax.eval_shape(lambda: self.update(weights, slots, clock, lambda _: (clock.step, None)))
        except Exception as error:
            raise UsageError(
                f"The optimizer cannot update this model ({summarize(error)}). Check its arguments, and that any "
                "optax.lookahead or optax.MultiSteps is its outermost part."
            ) from error
        if not is_constant(self.learning_rate):
            self._check_rate_can_move(weights)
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
        if capture.is_capturing():
            trained = {name: each for name, each in leaves_by_name(gradients).items() if not self._is_frozen(name)}
            capture.offer(capture.GRADIENTS, trained)
        gradients = self._where_frozen(optax.tree.zeros_like(gradients), gradients)
        norm = _global_norm(gradients)
        if self._max_gradient_norm is not None:
            scale = self._max_gradient_norm / jnp.maximum(norm, self._max_gradient_norm)
            gradients = jax.tree.map(lambda gradient: gradient * scale.astype(gradient.dtype), gradients)
        transformation = self._at(clock)
        slots = _with_current_hyperparameters(slots, lambda: transformation.init(weights))
        # Line searches and Polyak steps need the loss itself; other optimizers ignore it.
        updates, slots = transformation.update(
            gradients, slots, weights, value=loss, grad=gradients, value_fn=lambda at: loss_fn(at)[0]
        )
        # Weight decay would move a frozen weight even without a gradient.
        weights = self._where_frozen(weights, optax.apply_updates(weights, updates))
        return weights, slots, aux, {"loss": loss, "gradients_l2": norm}

    def rate_metrics(self, clock: Clock) -> dict[str, Scalar]:
        if self.learning_rate is None:
            return {}
        return {LEARNING_RATE.tag: value_at(self.learning_rate, clock)}

    def _at(self, clock: Clock) -> optax.GradientTransformationExtraArgs:
        return self._make(None if self.learning_rate is None else value_at(self.learning_rate, clock))

    def _is_frozen(self, name: str) -> bool:
        return is_chosen(self.frozen_weights, name)

    def _where_frozen(self, if_frozen: Tree, otherwise: Tree) -> Tree:
        pairs = zip(leaves_by_name(if_frozen).items(), jax.tree.leaves(otherwise), strict=True)
        leaves = [frozen if self._is_frozen(name) else other for (name, frozen), other in pairs]
        return jax.tree.unflatten(jax.tree.structure(otherwise), leaves)

    def _check_frozen(self, names: list[str], state_names: list[str]) -> None:
        places = places_of(names, state_names)
        for pattern in self.frozen_weights:
            if not covered([pattern.removeprefix("!")], places):
                tops = sorted({place.name.partition("/")[0] for place in places.values()})
                raise UsageError(
                    f"frozen_weights names {pattern!r}, which matches no weight. "
                    f"The names start with: {', '.join(tops)}.{suggest(pattern.removeprefix('!'), [*tops, *names])}"
                )
        if names and all(map(self._is_frozen, names)):
            raise UsageError("frozen_weights covers every weight, so nothing would be learned. Name fewer.")

    def _check_rate_can_move(self, weights: Tree) -> None:
        def lasting_slots(rate: Scalar) -> list[Any]:
            slots = jax.tree.leaves_with_path(self._make(rate).init(weights))
            return [leaf for path, leaf in slots if not _is_injected(path)]

        try:  # With no axis for its results, vmap refuses any that depends on the rate.
            jax.eval_shape(jax.vmap(lasting_slots, out_axes=None), jnp.ones(1))
        except ValueError as error:
            raise UsageError(
                "This optimizer reads its learning rate only at the start. Give a number, not a schedule."
            ) from error


def _global_norm(tree: Tree) -> Scalar:
    """By products, since XLA would store squares that Adam needs too; and of joined leaves, to compile less."""
    small = [leaf.ravel() for leaf in jax.tree.leaves(tree) if leaf.size <= _MOST_JOINED]
    large = [leaf for leaf in jax.tree.leaves(tree) if leaf.size > _MOST_JOINED]
    parts = [*large, jnp.concatenate(small)] if small else large
    return jnp.sqrt(sum(jnp.tensordot(part.conj(), part, part.ndim, precision="highest").real for part in parts))


def _with_current_hyperparameters(slots: Tree, init: Callable[[], Tree]) -> Tree:
    """`optax.inject_hyperparams` keeps its arguments in the slots, and ignores those that it is rebuilt with."""
    if not any(_is_injected(path) for path, _ in jax.tree.leaves_with_path(slots)):
        return slots
    return jax.tree.map_with_path(lambda path, old, new: new if _is_injected(path) else old, slots, init())


def _is_injected(path: tuple[Any, ...]) -> bool:
    return path[-2:-1] == (jax.tree_util.GetAttrKey("hyperparams"),)
