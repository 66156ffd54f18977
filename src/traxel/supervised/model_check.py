"""Checks that data suits a model. Compiled code cannot raise, and would give a label out of range a loss of 0."""

import contextlib
import pickle
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import TraxelError, UsageError, summarize
from traxel.models import Transformer, TransformerDecoder
from traxel.models.model import Model, Tree
from traxel.models.sequence.language_model import LanguageModel
from traxel.supervised.data.batch import Batch, Origin, spread
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.metrics.per_example import BINARY, OVER_CLASSES, MetricFn, bare, is_single_logit, without_column
from traxel.supervised.metrics.whole_set import OF_A_CLASSIFIER
from traxel.trainer.checkpoints.format.unpickling import unpickle
from traxel.trainer.distributed import hosts
from traxel.trainer.named_arrays import leaves_by_name
from traxel.trainer.state import Learner

_ROUNDING = 1e-3  # Of probabilities, which may have been mixed, or stored in 16 bits.
_FOR_REGRESSION = "For regression, set the loss and metrics to l2_loss"


class ModelCheck(NamedTuple):
    """A model, with the inputs that it was initialized on."""

    module: Any
    model: Model
    example: Tree

    def predict(self, learner: Learner, inputs: Tree) -> Tree:
        return self.model.apply(learner.weights, learner.model_state, inputs, jax.random.key(0), False)[0]

    def check_example_can_be_saved(self) -> None:
        try:
            unpickle(pickle.dumps(self.example, protocol=4))
        except (pickle.PickleError, AttributeError) as error:
            raise UsageError(
                f"A checkpoint cannot describe these inputs ({summarize(error)}). Give arrays of NumPy's own types, "
                "in plain dicts, lists and tuples; a Pipeline's preprocess can convert them."
            ) from error

    def hold(self, examples: Examples, metrics: Iterable[MetricFn], shapes: Learner) -> None:
        """Refuses examples that do not fit: now those that are at hand, and the others when they are read."""
        inputs = examples.first.inputs
        if leaves_by_name(inputs).keys() == leaves_by_name(self.example).keys():
            inputs = jax.tree.map(lambda leaf, like: np.zeros(leaf.shape, like.dtype), inputs, self.example)
        with self.wording_failures(examples):
            outputs = jax.eval_shape(self.predict, shapes, inputs)
        functions = list(map(bare, metrics))
        has_classes = any(function in OVER_CLASSES for function in functions) and hasattr(outputs, "shape")
        is_binary = any(function in BINARY for function in functions)
        if any(function in OF_A_CLASSIFIER for function in functions) and hasattr(outputs, "shape"):
            has_classes |= not is_single_logit(outputs)
            is_binary |= is_single_logit(outputs)
        if has_classes and outputs.ndim < 2:
            raise UsageError(
                "The model gives one number for each example, and not a logit for each class. For two classes, use "
                f"binary_cross_entropy. {_FOR_REGRESSION}."
            )
        codec = examples.description.codec
        if codec and has_classes and outputs.shape[-1] < codec.vocab_size:
            raise UsageError(
                f"The text has {codec.vocab_size} kinds of token, and the model {outputs.shape[-1]} outputs. "
                f"Set its {(_vocabulary_settings(self.module) or ['vocab_size'])[-1]} to {codec.vocab_size}."
            )

        def check(batch: Batch, origin: Origin) -> None:
            if has_classes:
                _check_classes(batch, origin, outputs.ndim, outputs.shape[-1])
            if is_binary:
                fix = "a binary target lies from 0 to 1. For more classes, use cross_entropy"
                _refuse(batch, origin, (batch.targets < 0) | (batch.targets > 1 + _ROUNDING), fix)
            check_vocabulary(self.module, batch.inputs, origin)

        examples.hold_to(inputs, check)

    @contextlib.contextmanager
    def wording_failures(self, examples: Examples) -> Iterator[None]:
        try:
            yield
        except TraxelError:
            raise
        except Exception as error:
            given, first = (jax.tree.map(lambda x: x.shape[1:], tree) for tree in (examples.first.inputs, self.example))
            if given == first:
                raise UsageError(f"The model or a metric fails on {examples.name} ({summarize(error)}).") from error
            raise UsageError(
                f"The inputs of {examples.name} have shape {given}, but the model was made for {first} "
                f"({summarize(error)}). Give all sets one form."
            ) from error

    def check_is_causal(self, learner: Learner) -> None:
        """A sequence is its own target, so a model that sees the token which it predicts would only learn to copy."""
        tokens = jax.tree.map(lambda leaf: np.ones((2, *leaf.shape[1:]), leaf.dtype), self.example)
        *source, target = jax.tree.leaves(tokens)
        target[1, -1] = 2 if source else 0  # In a pair, 0 is padding, which a model may mask.
        outputs = hosts.fetch(jax.jit(self.predict)(learner, tokens))
        if hasattr(outputs, "shape") and not np.allclose(outputs[0], outputs[1], atol=1e-5):
            raise UsageError(
                "The model sees the token that it is to predict, or a later one. Shift its input one step to the "
                "right inside the model, let it attend only to the past, and give each sequence as its own target."
            )


def check_vocabulary(module: Any, inputs: Tree, origin: Origin) -> None:
    for setting, tokens in zip(_vocabulary_settings(module), jax.tree.leaves(inputs), strict=False):
        size = getattr(module, setting)
        if size and isinstance(tokens, np.ndarray) and (is_wrong := (tokens < 0) | (tokens >= size)).any():
            raise UsageError(
                f"Example {origin.first(is_wrong)} of {origin.name} has token {tokens[is_wrong][0]}, but {setting} is "
                f"{size}. Number the tokens from 0, or raise it."
            )


def _vocabulary_settings(module: Any) -> list[str]:
    """Returns a stock model's, for each array of its inputs."""
    if isinstance(module, Transformer):
        return ["input_vocab_size", "output_vocab_size" if module.output_vocab_size else "input_vocab_size"]
    return ["vocab_size"] if isinstance(module, LanguageModel | TransformerDecoder) else []


def _check_classes(batch: Batch, origin: Origin, n_axes: int, n_classes: int) -> None:
    """`n_axes` are those of the logits. The metrics refuse targets of any other shape."""
    labels = without_column(batch.targets, n_axes - 1)
    batch = Batch(None, labels, without_column(batch.weights, n_axes - 1))
    if labels.ndim < n_axes:
        if labels.dtype.kind == "f":
            _refuse(batch, origin, labels != np.round(labels), f"a classifier needs integer labels. {_FOR_REGRESSION}")
        fix = f"the model has {n_classes} outputs. Number the classes from 0, and give the last layer one for each"
        _refuse(batch, origin, (labels < 0) | (labels >= n_classes), fix)
    elif labels.ndim == n_axes and labels.shape[-1] == n_classes and batch.weights.ndim < n_axes:
        is_wrong = (labels < 0).any(axis=-1) | (abs(labels.sum(axis=-1, dtype=float) - 1) > _ROUNDING)
        fix = "a row must be one-hot, or add up to 1. For several classes at once, use binary_cross_entropy"
        _refuse(batch, origin, is_wrong, f"{fix}. {_FOR_REGRESSION}")


def _refuse(batch: Batch, origin: Origin, is_wrong: npt.NDArray[np.bool_], fix: str) -> None:
    """A target without weight may be anything."""
    if is_wrong.any() and (is_wrong := is_wrong & (spread(batch.weights, is_wrong.shape, origin.name) > 0)).any():
        label = np.array2string(batch.targets[is_wrong][0], threshold=10, max_line_width=sys.maxsize)
        raise UsageError(f"Example {origin.first(is_wrong)} of {origin.name} has label {label}, but {fix}.")
