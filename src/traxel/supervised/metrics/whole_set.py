"""Metrics that are no mean over examples, and so are computed once, from the whole evaluation set."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.documentation import documented
from traxel.supervised.metrics.per_example import Values, bare, is_single_logit, l2_loss, labels_for, shaped_like

Column = npt.NDArray[Any]

_MOST_CLASSES_IN_A_MATRIX = 1000
_OF_A_CLASSIFIER = """
Args:
  logits (array): The model's output for each class, or a single logit for class 1 of two.
  labels (array): The true classes: whole numbers from 0, or one-hot rows.
"""


def whole_set_metric(score: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that makes a metric of the whole evaluation set, such as a correlation.

    The decorated function maps a batch's (outputs, targets) to a tuple of arrays with a row for each example, and JAX
    traces it. Those rows are gathered over the whole set, without padding, and are then given to `score`.

    Args:
      score: `score(*arrays, sample_weight=weights)` returns the metric, from NumPy arrays. Most of scikit-learn's
        metrics have this form. If the weights are for each token, a row is a token.
    """
    checks.function("score", score)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def metric(*arguments: Any, **options: Any) -> Any:
            return function(*arguments, **options)

        # The original may serve other metrics, so it is not marked. `bare` would look through a `__wrapped__`.
        del functools.update_wrapper(metric, function).__wrapped__
        vars(metric).update(whole_set_score=score, __signature__=inspect.signature(function))
        return metric

    return decorate


def _classes(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Returns the true and the predicted classes: as booleans if there are two."""
    if is_single_logit(logits):
        return labels > 0.5, shaped_like(logits, labels) > 0
    labels = labels_for(logits, labels)
    true = labels.argmax(axis=-1) if labels.shape == logits.shape else labels
    kind = bool if logits.shape[-1] == 2 else jnp.int32
    return true.astype(kind), logits.argmax(axis=-1).astype(kind)


def _flat(weights: Column, *columns: Column) -> list[Column]:
    """Gives each token a row, with the weight of its example."""
    return [np.repeat(weights, columns[0].size // len(weights)), *(column.ravel() for column in columns)]


def _over_classes(ratio: str, is_macro: bool, true: Column, predicted: Column, sample_weight: Column) -> float:
    """Divides each class's hits by its count. A class that is neither true nor predicted anywhere is left out."""
    weights, true, predicted = _flat(sample_weight, true, predicted)
    count = functools.partial(np.bincount, minlength=max(true.max(), predicted.max(), 1) + 1)
    hits, n_true, n_predicted = (
        count(true, weights * (true == predicted)),
        count(true, weights),
        count(predicted, weights),
    )
    totals = {"precision": n_predicted, "recall": n_true, "f1": (n_true + n_predicted) / 2}[ratio]
    scores = hits / np.where(totals > 0, totals, 1)
    return scores[n_true + n_predicted > 0].mean() if is_macro or true.dtype != bool else scores[1]


@documented(_OF_A_CLASSIFIER)
@whole_set_metric(functools.partial(_over_classes, "precision", False))
def precision(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The fraction of the predictions of a class that are right: for class 1 of two, or else the macro average."""
    return _classes(logits, labels)


@documented(_OF_A_CLASSIFIER)
@whole_set_metric(functools.partial(_over_classes, "recall", False))
def recall(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The fraction of the examples of a class that are found: for class 1 of two, or else the macro average."""
    return _classes(logits, labels)


@documented(_OF_A_CLASSIFIER)
@whole_set_metric(functools.partial(_over_classes, "f1", True))
def macro_f1(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The harmonic mean of each class's precision and recall, averaged over the classes."""
    return _classes(logits, labels)


def _area(is_positive: Column, scores: Column, weights: Column) -> float:
    """The chance that a positive example scores above a negative one, where a tie counts half."""
    ranks = np.unique(scores, return_inverse=True)[1]
    positive, negative = np.bincount(ranks, weights * is_positive), np.bincount(ranks, weights * ~is_positive)
    n_pairs = positive.sum() * negative.sum()
    return (positive * (negative.cumsum() - negative / 2)).sum() / n_pairs if n_pairs else np.nan


def _mean_area(true: Column, scores: Column, sample_weight: Column) -> float:
    weights, classes = _flat(sample_weight, true)
    if true.dtype == bool:
        return _area(classes, scores.ravel(), weights)
    scores = scores.reshape(len(classes), -1)
    return float(np.mean([_area(classes == each, scores[:, each], weights) for each in np.unique(classes)]))


@documented(_OF_A_CLASSIFIER)
@whole_set_metric(_mean_area)
def roc_auc(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The area under the ROC curve. With over two classes, it is the mean of each against the rest.

    It is NaN if the labels have only one class.
    """
    true, _ = _classes(logits, labels)
    # Probabilities near 1 would round to ties.
    if is_single_logit(logits):
        return true, shaped_like(logits, labels)
    return true, logits[..., 1] - logits[..., 0] if true.dtype == bool else jax.nn.log_softmax(logits)


def _matrix(true: Column, predicted: Column, sample_weight: Column) -> Column:
    weights, true, predicted = _flat(sample_weight, true.astype(int), predicted.astype(int))
    n = max(true.max(), predicted.max(), 1) + 1
    return np.bincount(true * n + predicted, weights, minlength=n * n).reshape(n, n)


@documented(_OF_A_CLASSIFIER)
@whole_set_metric(_matrix)
def confusion_matrix(logits: Array, labels: Array) -> tuple[Array, Array]:
    """How often each true class, a row, is predicted as each class, a column. TensorBoard shows it as an image.

    It takes at most 1,000 classes.
    """
    if not is_single_logit(logits) and np.shape(logits)[-1] > _MOST_CLASSES_IN_A_MATRIX:
        raise UsageError(
            f"confusion_matrix takes at most {_MOST_CLASSES_IN_A_MATRIX:,} classes, but the model has "
            f"{logits.shape[-1]:,}. Leave it out of the metrics."
        )
    return _classes(logits, labels)


confusion_matrix.is_matrix = True  # type: ignore[attr-defined]


def is_matrix(metric: Callable[..., Any]) -> bool:
    """Whether its result is a picture, and no number."""
    return hasattr(bare(metric), "is_matrix")


def _explained(targets: Column, squared_errors: Column, sample_weight: Column) -> float:
    targets = targets.reshape(len(targets), -1).astype(np.float64)
    error = np.average(squared_errors.reshape(targets.shape), axis=0, weights=sample_weight)
    deviations = targets - targets[0]  # So that constant targets have a variance of exactly 0.
    variance = np.average((deviations - np.average(deviations, 0, sample_weight)) ** 2, 0, sample_weight)
    return np.where(variance > 0, 1 - error / np.where(variance > 0, variance, 1), error == 0).mean()


@documented(l2_loss)
@whole_set_metric(_explained)
def r2(outputs: Values, targets: Values) -> tuple[Array, Array]:
    """R², the fraction of the targets' variance that the model explains, averaged over the outputs."""
    return targets, l2_loss(outputs, targets)


OF_A_CLASSIFIER = (confusion_matrix, macro_f1, precision, recall, roc_auc)
