"""Losses and metrics. Each gives one value for each example or token; the loop weighs and averages."""

import inspect
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from traxel.errors import UsageError
from traxel.models.contract import Tree
from traxel.supervised.inputs import Examples

Metric = Callable[[Tree, Array], Array]
"""Maps (outputs, targets) to values that lead with the batch axis."""


def cross_entropy(logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    """-log softmax(logits)[label]"""
    _check_labels(logits, labels)
    is_label = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    return -jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(axis=-1)


def accuracy(logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    """1 where the largest logit is the label's, else 0."""
    _check_labels(logits, labels)
    return (logits.argmax(axis=-1) == labels).astype(jnp.float32)


def l2_loss(outputs: Float[Array, "*shape"], targets: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """(output - target)^2. A single output, [B, 1], matches targets of shape [B]."""
    if outputs.shape not in (targets.shape, (*targets.shape, 1)):
        raise UsageError(f"The model gives shape {outputs.shape}, but the targets have {targets.shape}.")
    return jnp.square(outputs.reshape(targets.shape) - targets)


STOCK_LOSSES: dict[str, Metric] = {"cross_entropy": cross_entropy, "l2_loss": l2_loss}


def default_metrics(loss_fn: Metric) -> dict[str, Metric]:
    return {"loss": loss_fn} | ({"accuracy": accuracy} if inspect.unwrap(loss_fn) is cross_entropy else {})


def check_label_range(examples: Examples, metrics: Iterable[Metric], outputs: Tree) -> None:
    """Compiled code cannot raise, and would give a label that is out of range a loss of 0."""
    if not any(inspect.unwrap(metric) in (cross_entropy, accuracy) for metric in metrics):
        return
    _, labels, weights = examples.all
    n_classes = outputs.shape[-1]
    counts = np.expand_dims(weights > 0, tuple(range(weights.ndim, labels.ndim)))
    if len(wrong := np.argwhere(((labels < 0) | (labels >= n_classes)) & counts)):
        raise UsageError(
            f"Example {wrong[0, 0]} of {examples.name} has label {labels[tuple(wrong[0])]}, but the model "
            f"has {n_classes} outputs. Number the classes from 0, and give the last layer one for each."
        )


def weighted_total(name: str, values: Array, weights: Array) -> tuple[Array, Array]:
    """Returns sum(weight x value) and sum(weight). An example's weight covers each of its values."""
    if values.shape[: weights.ndim] != weights.shape:
        raise UsageError(
            f"{name} must give a value for each of the weights, shape {weights.shape}, but gives shape "
            f"{values.shape}. Leave the mean to the loop, which weighs each example exactly once."
        )
    weights = jnp.broadcast_to(jnp.expand_dims(weights, range(weights.ndim, values.ndim)), values.shape)
    return jnp.where(weights > 0, weights * values, 0).sum(), weights.sum()


def _check_labels(logits: Array, labels: Array) -> None:
    if logits.shape[:-1] != labels.shape or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise UsageError(
            f"Logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, but the targets "
            f"are {labels.dtype}{list(labels.shape)}. For regression, set the loss and metrics to l2_loss."
        )
