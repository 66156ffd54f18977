"""The part of an evaluation that decodes, for metrics such as BLEU."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from traxel.errors import TraxelError, UsageError, summarize
from traxel.models.model import Tree
from traxel.supervised.data.batch import Batch, Indices
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.decoding.decoder import Decoder
from traxel.supervised.decoding.search import Sequences
from traxel.supervised.metrics.per_example import MetricFn
from traxel.supervised.model_check import ModelCheck
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import EVAL
from traxel.trainer.tracking.metrics import Metric

SHOWN = Metric("decoded", "Some sources, the model's greedy outputs for them, and the references.", EVAL)
_N_SHOWN = 8


class Decoded(NamedTuple):
    """Text, or lists of tokens, in the order of the examples."""

    sources: Sequence[Any]
    outputs: Sequence[Any]
    references: Sequence[Any]

    def as_text(self) -> str:
        shown = list(zip(*self, strict=True))[:: -(-len(self.sources) // _N_SHOWN)]
        return "\n\n".join("source:    {}\noutput:    {}\nreference: {}".format(*each) for each in shown)


class DecodedEvaluation:
    """Decodes greedily. An example counts once whatever its weights are, unless they are all 0."""

    def __init__(self, metrics: Mapping[str, MetricFn], examples: Examples, model_check: ModelCheck) -> None:
        what = f"The metric {next(iter(metrics))!r}"
        if not examples.pipeline.teacher_forcing:
            raise UsageError(f"{what} is for an encoder-decoder, and {examples.name} has no pairs. Leave it out.")
        if examples.end_token is None:
            raise UsageError(
                f"{what} decodes up to an end token, and the targets of {examples.name} have none. End each with a "
                "token that stands nowhere else, such as 1."
            )
        self._metrics, self._examples, self._codec = metrics, examples, examples.description.codec
        vocab_size, trained_length = self._codec and self._codec.vocab_size, model_check.example[1].shape[1]
        self._decoder = Decoder(
            model_check.module, model_check.model, vocab_size, trained_length, examples.pipeline.bucket_boundaries
        )
        first = [self._read(examples.first.targets[0])]
        self.scores(Decoded(first, first, first))  # So that a missing extra or a bad argument shows before training.

    def decode(self, learner: Learner, batch: Batch) -> Tree:
        """Is pure. Returns the rows that `read` takes."""
        source, (n_rows, length) = batch.inputs[0], batch.targets.shape
        counts = batch.weights.reshape(n_rows, -1).any(axis=1)
        limits = jnp.where(counts, self._decoder.default_limit((source != 0).sum(axis=1)).clip(length), 0).astype(
            jnp.int32
        )
        tokens = jnp.zeros((n_rows, max(self._decoder.default_limit(np.array(length)), length)), source.dtype)
        network, no_keys = (learner.weights, learner.model_state), jnp.zeros((n_rows, 2), jnp.uint32)
        prompts = Sequences(tokens, 0 * limits, limits)
        found = self._decoder.sample(network, source, prompts, self._examples.end_token, no_keys, 0.0)
        return counts, source, found.tokens, found.end, batch.targets

    def read(self, batches: Sequence[Tree], numbers: Sequence[Indices]) -> Decoded:
        rows = {}
        for some, batch in zip(numbers, batches, strict=True):
            for number, counts, source, output, end, target in zip(some.tolist(), *batch, strict=False):
                if counts:
                    reference = self._examples.description.reference(number) or self._read(target)
                    rows[number] = self._read(source), self._as_given(output[:end].tolist()), reference
        if not rows:
            raise UsageError(f"The weights of {self._examples.name} are all 0. Check them and id_to_mask.")
        return Decoded(*map(list, zip(*(rows[number] for number in sorted(rows)), strict=True)))

    def scores(self, decoded: Decoded) -> dict[str, Any]:
        return {name: _score(name, metric, decoded) for name, metric in self._metrics.items()}

    def _read(self, padded: Any) -> Any:
        tokens = np.trim_zeros(padded, "b").tolist()
        return self._as_given(tokens[:-1] if tokens[-1:] == [self._examples.end_token] else tokens)

    def _as_given(self, tokens: list[int]) -> Any:
        return self._codec.decode(tokens) if self._codec else tokens


def _score(name: str, metric: MetricFn, decoded: Decoded) -> float:
    try:
        return float(metric(decoded.outputs, decoded.references))
    except TraxelError:
        raise
    except Exception as error:
        raise UsageError(
            f"The metric {name!r} must map (outputs, references) to a number, but fails ({summarize(error)})."
        ) from error
