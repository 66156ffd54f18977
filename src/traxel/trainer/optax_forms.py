"""Brings the forms in which an Optax optimizer may be given to one: a function of the learning rate."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from traxel.errors import UsageError, summarize
from traxel.models.model import Tree
from traxel.trainer.schedules.scheduled import ScheduledValue, check_schedulable

Factory = Callable[[Any], optax.GradientTransformationExtraArgs]

_WANTED = "optimizer must be an Optax optimizer such as optax.adam (in gin: @optax.adam)"


class _LookaheadSlots(NamedTuple):
    state: Tree
    slow_weights: Tree


def as_factory(
    optimizer: Any, learning_rate: ScheduledValue | None, default_rate: float
) -> tuple[Factory, ScheduledValue | None]:
    """Also returns the rate to call it with, which is None if the optimizer keeps that to itself."""
    bound = _bound_arguments(optimizer)
    has_own_rate = _is_transformation(optimizer) or "learning_rate" in bound
    if has_own_rate and learning_rate is not None:
        raise UsageError(
            "The optimizer is already built with a rate of its own, so the learning rate would be "
            "ignored. Set that to None, or pass the optimizer uncalled: optax.adam, not optax.adam(...)."
        )
    if callable(bound.get("learning_rate")):  # As in Optax, such a schedule counts updates and not the trainer's steps.
        optimizer = _built(optimizer)
    if _is_transformation(optimizer):
        return lambda rate: _uniform(optimizer), None
    if has_own_rate:
        learning_rate = check_schedulable("The optimizer's learning_rate", bound["learning_rate"])
        optimizer = functools.partial(_with_other_rate, optimizer)
    _built(optimizer, default_rate)
    return lambda rate: _uniform(optimizer(rate)), default_rate if learning_rate is None else learning_rate


def _bound_arguments(optimizer: Any) -> dict[str, Any]:
    if not isinstance(optimizer, functools.partial):
        return {}
    return dict(zip(inspect.signature(optimizer.func).parameters, optimizer.args, strict=False)) | optimizer.keywords


def _with_other_rate(optimizer: functools.partial[Any], rate: Any) -> Any:
    return optimizer.func(**_bound_arguments(optimizer) | {"learning_rate": rate})


def _is_transformation(candidate: Any) -> bool:
    return hasattr(candidate, "init") and hasattr(candidate, "update")


def _built(optimizer: Any, *arguments: Any) -> Any:
    try:
        built = optimizer(*arguments) if callable(optimizer) else None
    except (TypeError, ValueError) as error:
        raise UsageError(f"{_WANTED}, but calling it with a learning rate fails ({summarize(error)}).") from error
    if not _is_transformation(built):
        raise UsageError(f"{_WANTED}, but is {optimizer!r}.")
    return built


def _uniform(transformation: Any) -> optax.GradientTransformationExtraArgs:
    """Returns one that takes plain weights, and the loss among its keywords."""
    if getattr(transformation.init, "__module__", None) == optax.lookahead.__module__:
        return _with_slow_weights(transformation)
    # It passes keywords on to the optimizer inside, but its type does not say so.
    if isinstance(getattr(transformation.update, "__self__", None), optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(transformation.init, transformation.update)
    return optax.with_extra_args_support(transformation)


def _with_slow_weights(lookahead: Any) -> optax.GradientTransformationExtraArgs:
    """The model's weights are the fast ones, which equal the slow ones after every `sync_period` updates."""

    def init(weights: Tree) -> Tree:
        return _LookaheadSlots(lookahead.init(optax.LookaheadParams.init_synced(weights)), weights)

    def update(updates: Tree, state: Tree, params: Tree = None, **extra_args: Any) -> tuple[Tree, Tree]:
        both, inner = lookahead.update(updates, state.state, optax.LookaheadParams(params, state.slow_weights))
        return both.fast, _LookaheadSlots(inner, optax.apply_updates(state.slow_weights, both.slow))

    return optax.GradientTransformationExtraArgs(init, update)
