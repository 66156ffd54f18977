"""Losses and metrics. Each gives one value for each example or token; the loop weighs and averages."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.settings import checks
from traxel.settings.describe import is_plain
from traxel.settings.documentation import documented

MetricFn = Callable[..., Array]
"""Maps (outputs, targets) to values that lead with the batch axis.

One that takes `weights` too may give a single value for each example. One with an attribute `after_mean` has that
applied to its mean, and `reweigh` is applied to the weights.
"""

Logits = Float[Array, "*batch classes"]
Labels = Shaped[Array, "*batch"] | Shaped[Array, "*batch 1"] | Shaped[Array, "*batch classes"]
"""Whole numbers of any type, also as a column; or rows with each class's probability, such as one-hot ones."""
Values = Float[Array, "*batch"]

_OF_CLASSES = """
Args:
  logits: The model's output for each class, before the softmax.
  labels (array): The true classes: whole numbers from 0, or rows that add up to 1, such as one-hot ones.
"""


@documented(_OF_CLASSES)
def cross_entropy(logits: Logits, labels: Labels, label_smoothing: float = 0.0) -> Values:
    """The loss of a classifier or a language model: -log softmax(logits)[label].

    Args:
      label_smoothing: The fraction of the label that is spread evenly over all classes.
    """
    labels = labels_for(logits, labels)
    shifted = logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    log_total = jnp.log(jnp.exp(shifted).sum(axis=-1))
    if labels.shape == logits.shape:
        losses = jnp.where(labels > 0, labels * (log_total[..., None] - shifted), 0).sum(axis=-1)
    else:
        is_label = jax.nn.one_hot(labels.astype(jnp.int32), logits.shape[-1], dtype=bool)
        losses = log_total - jnp.where(is_label, shifted, 0).sum(axis=-1)
        if jnp.issubdtype(labels.dtype, jnp.floating):  # Inside a user's own loss, nothing else checks them.
            losses = jnp.where(labels == jnp.round(labels), losses, jnp.nan)
    share = checks.number(0, 1)("label_smoothing", label_smoothing)
    return (1 - share) * losses + share * (log_total - shifted.mean(axis=-1)) if share else losses


@documented(_OF_CLASSES)
def accuracy(logits: Logits, labels: Labels) -> Values:
    """1 where the largest logit is the label's, else 0."""
    labels = labels_for(logits, labels)
    classes = labels.argmax(axis=-1) if labels.shape == logits.shape else labels
    return (logits.argmax(axis=-1) == classes).astype(jnp.float32)


@documented(_OF_CLASSES)
def top_k_accuracy(logits: Logits, labels: Labels, k: int = 5) -> Values:
    """1 where the label's logit is among the k largest, else 0. In a tie the later class ranks higher.

    Args:
      k: How many guesses the model has. It must be below the number of classes.
    """
    labels = labels_for(logits, labels)
    if checks.check_count("k", k) >= (n_classes := logits.shape[-1]):
        raise UsageError(f"top_k_accuracy with k={k} is always 1, since there are {n_classes} classes. Lower k.")
    classes = (labels.argmax(axis=-1) if labels.shape == logits.shape else labels.astype(jnp.int32))[..., None]
    own = jnp.take_along_axis(logits, classes, axis=-1)
    is_ahead = ~(logits <= own) | ((logits == own) & (jnp.broadcast_to(jnp.arange(n_classes), logits.shape) > classes))
    return (is_ahead.sum(axis=-1) < k).astype(jnp.float32)


@documented(_OF_CLASSES)
def sequence_accuracy(logits: Logits, labels: Labels, weights: Array) -> Float[Array, " batch"]:
    """1 for a sequence whose every token is right, else 0.

    Args:
      weights: Each token's weight. One of weight 0, such as padding, is left out.
    """
    is_right = accuracy(logits, labels) == 1
    is_fine = is_right | (spread(without_column(weights, is_right.ndim), is_right.shape) == 0)
    return is_fine.reshape(len(is_fine), -1).all(axis=1).astype(jnp.float32)


@documented(_OF_CLASSES)
def perplexity(logits: Logits, labels: Labels) -> Values:
    """The exponential of the mean cross-entropy."""
    return cross_entropy(logits, labels)


perplexity.after_mean = np.exp  # type: ignore[attr-defined]


@documented(_OF_CLASSES)
def bits_per_token(logits: Logits, labels: Labels) -> Values:
    """The cross-entropy in bits."""
    return cross_entropy(logits, labels) / math.log(2)


def binary_cross_entropy(logits: Values, targets: Values) -> Values:
    """The loss for yes-or-no targets: -t log sigmoid(x) - (1 - t) log sigmoid(-x).

    Args:
      logits: The model's output for each target, before the sigmoid.
      targets: The truth, from 0 to 1.
    """
    logits, targets = shaped_like(logits, targets), targets.astype(jnp.float32)
    return -targets * jax.nn.log_sigmoid(logits) - (1 - targets) * jax.nn.log_sigmoid(-logits)


@documented(binary_cross_entropy)
def binary_accuracy(logits: Values, targets: Values) -> Values:
    """1 where the logit's sign agrees with whether the target is above a half, else 0."""
    return ((shaped_like(logits, targets) > 0) == (targets > 0.5)).astype(jnp.float32)


def l2_loss(outputs: Values, targets: Values) -> Values:
    """The squared error, for regression.

    Args:
      outputs: The model's output for each target.
      targets: The true values.
    """
    return jnp.square(shaped_like(outputs, targets) - targets)


@documented(l2_loss)
def mean_absolute_error(outputs: Values, targets: Values) -> Values:
    """The absolute error, or L1 loss, for regression. Outliers sway it less than the squared error."""
    return jnp.abs(shaped_like(outputs, targets) - targets)


FOR_REGRESSION = (l2_loss, mean_absolute_error)
STOCK_LOSSES: dict[str, MetricFn] = {f.__name__: f for f in (binary_cross_entropy, cross_entropy, *FOR_REGRESSION)}
OVER_CLASSES = (accuracy, bits_per_token, cross_entropy, perplexity, sequence_accuracy, top_k_accuracy)
BINARY = (binary_accuracy, binary_cross_entropy)


def default_metrics(loss_fn: MetricFn) -> dict[str, MetricFn]:
    if bare(loss_fn) is cross_entropy:
        return {"loss": cross_entropy, "accuracy": accuracy}  # Without any label smoothing, which is for training.
    return {"loss": loss_fn} | ({"accuracy": binary_accuracy} if bare(loss_fn) is binary_cross_entropy else {})


def stock_loss_to_plain(loss_fn: Any) -> dict[str, Any] | None:
    """Returns its name and arguments, or None for a loss of the user's own. gin's arguments stay in the config."""
    names = [name for name, loss in STOCK_LOSSES.items() if bare(loss_fn) is loss]
    arguments = getattr(loss_fn, "keywords", {})
    return {"name": names[0], "arguments": dict(arguments)} if names and is_plain(arguments) else None


def stock_loss_from_plain(plain: dict[str, Any]) -> MetricFn:
    return functools.partial(STOCK_LOSSES[plain["name"]], **plain["arguments"])


def bare(metric: MetricFn) -> Any:
    """Looks through gin's wrapper and `functools.partial`."""
    metric = inspect.unwrap(metric)
    return bare(metric.func) if isinstance(metric, functools.partial) else metric


def weighted_total(name: str, metric: MetricFn, outputs: Tree, targets: Array, weights: Array) -> tuple[Array, Array]:
    """Returns sum(weight x value) and sum(weight). An example's weight covers each of its values."""
    weights = getattr(bare(metric), "reweigh", jnp.asarray)(weights)
    if "weights" in inspect.signature(metric).parameters:
        values = metric(outputs, targets, weights=weights)
        weights = weights.max(axis=tuple(range(max(values.ndim, 1), weights.ndim)))
    else:
        values = metric(outputs, targets)
        weights = without_column(weights, max(values.ndim, 1))
    if values.shape[: weights.ndim] != weights.shape:
        raise UsageError(
            f"{name} must give a value for each of the weights, shape {weights.shape}, but gives shape "
            f"{values.shape}. Leave the mean to the loop, which weighs each example exactly once."
        )
    weights = spread(weights, values.shape)
    return jnp.where(weights > 0, weights * values, 0).sum().astype(jnp.float32), weights.sum()


def whole_set_score(metric: MetricFn) -> Callable[..., Any] | None:
    """Returns None for a metric that is a mean."""
    return getattr(bare(metric), "whole_set_score", None)


def weighted_rows(name: str, metric: MetricFn, outputs: Tree, targets: Array, weights: Array) -> list[Array]:
    """Returns the weights and what a metric of the whole set keeps, with a row for each weight."""
    kept = metric(outputs, targets)
    arrays = [jnp.asarray(array) for array in (kept if isinstance(kept, tuple | list) else [kept])]
    weights = without_column(weights, max(min(array.ndim for array in arrays), 1))
    if any(array.shape[: weights.ndim] != weights.shape for array in arrays):
        raise UsageError(
            f"{name} must give arrays with a row for each of the weights, shape {weights.shape}, but gives shapes "
            f"{[array.shape for array in arrays]}. Reduce them in the score, which gets all rows at once."
        )
    return [array.reshape(weights.size, *array.shape[weights.ndim :]) for array in (weights, *arrays)]


def is_single_logit(outputs: Any) -> bool:
    """Whether a classifier gives one logit, for class 1 of two, and not one for each class."""
    return hasattr(outputs, "shape") and (len(outputs.shape) == 1 or outputs.shape[-1] == 1)


def without_column(array: Any, n_axes: int) -> Any:
    """Labels in a column, [N, 1], and the weights that go with them, stand for [N]."""
    return array[..., 0] if array.ndim == n_axes + 1 and array.shape[-1] == 1 else array


def spread(weights: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(jnp.expand_dims(weights, range(weights.ndim, len(shape))), shape)


def shaped_like(outputs: Array, targets: Array) -> Array:
    """A single output, [B, 1], matches targets of shape [B], and the other way round."""
    shape = getattr(outputs, "shape", ())
    if shape not in (targets.shape, (*targets.shape, 1)) and (*shape, 1) != targets.shape:
        raise UsageError(
            f"The model gives shape {jax.tree.map(jnp.shape, outputs)}, but the targets have {targets.shape}. "
            "Give the last layer one output for each target."
        )
    return outputs.reshape(targets.shape)


def labels_for(logits: Array, targets: Array) -> Array:
    if not hasattr(logits, "shape"):
        raise UsageError(f"The model gives a {type(logits).__name__}, not logits. Pick them out in a loss of your own.")
    labels = without_column(targets, logits.ndim - 1)
    if labels.shape not in (logits.shape[:-1], logits.shape):
        raise UsageError(
            f"Logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, or one-hot rows, but the "
            f"targets are {targets.dtype}{list(targets.shape)}. Give the last layer one output for each class. "
            "For regression, set the loss and metrics to l2_loss."
        )
    return labels
