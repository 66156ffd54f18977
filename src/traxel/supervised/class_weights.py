"""Weights in the training loss for each class, against imbalance."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.metrics.per_example import is_single_logit, labels_for, spread, without_column

_BATCH_SIZE = 1024


def check_class_weights(name: str, value: Any) -> str | tuple[float, ...]:
    if isinstance(value, str):
        return checks.one_of(["balanced"])(name, value)
    if isinstance(value, dict):
        if set(value) != set(range(len(value))):
            raise UsageError(f"{name} must have the keys 0, 1 and so on, one for each class, but has {list(value)}.")
        value = [value[index] for index in range(len(value))]
    if not any(weights := checks.tuple_of(checks.number(0))(name, value)):
        raise UsageError(f"{name} are all 0, so nothing would be learned. Give some class a weight.")
    return weights


def weighted_by_class(class_weights: Sequence[float], logits: Any, targets: Array, weights: Array) -> Array:
    """Multiplies each example's weight by that of its class. A soft label gets the mean of its classes'."""
    labels = targets if is_single_logit(logits) else labels_for(logits, targets)
    if len(class_weights) != (n_classes := _n_classes(logits)):
        raise UsageError(
            f"class_weights has {len(class_weights)} weights, but the model has {n_classes} classes. Give one for each."
        )
    table = jnp.asarray(class_weights, jnp.float32)
    if is_single_logit(logits):
        factors = table[0] + (table[1] - table[0]) * labels.astype(jnp.float32)
    elif labels.shape == logits.shape:
        factors = labels.astype(jnp.float32) @ table
    else:
        factors = table[jnp.clip(labels.astype(jnp.int32), 0, n_classes - 1)]  # A masked label may be anything.
    return factors * spread(without_column(weights, factors.ndim), factors.shape)


def balanced(examples: Examples, logits: Any) -> tuple[float, ...]:
    """Returns weights under which every class that occurs counts equally. `logits` has the shape of one example's."""
    if examples.n_examples is None:
        raise UsageError(
            f"class_weights='balanced' counts the labels of {examples.name}, and that is a stream. Give the weights."
        )
    n_classes = _n_classes(logits)

    @jax.jit
    def count(targets: Array, weights: Array) -> Array:
        """The total weight is linear in the classes' weights, so its gradient is each class's count."""
        # Sequences vary in length from bucket to bucket.
        shape = (*targets.shape[: logits.ndim - 1], logits.shape[-1]) if logits.ndim > 1 else (len(targets),)
        like = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.grad(lambda table: weighted_by_class(table, like, targets, weights).sum())(jnp.ones(n_classes))

    counts, size = np.zeros(n_classes), min(_BATCH_SIZE, examples.n_examples)
    for batch, _ in examples.passes(size, None, False, slice(None))():
        counts += np.asarray(count(batch.targets, batch.weights))
    return tuple(np.where(counts > 0, counts.sum() / np.count_nonzero(counts) / np.where(counts, counts, 1), 0))


def _n_classes(logits: Any) -> int:
    return 2 if is_single_logit(logits) else np.shape(logits)[-1]
