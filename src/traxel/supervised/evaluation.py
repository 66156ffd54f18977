"""Exact evaluation: one pass that weighs every example once, whatever the batch size or device count."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.models.model import Model, Tree
from traxel.seeds import KeyData, derive_key
from traxel.settings.memory import check_fits_in_memory
from traxel.supervised import steps
from traxel.supervised.data.batch import Batch
from traxel.supervised.data.examples.base import Examples, Pass
from traxel.supervised.data.feed import check_batches_fit
from traxel.supervised.data.labeled_data import Expected, open_examples
from traxel.supervised.data.pipeline import ONLY_FOR_TRAINING
from traxel.supervised.decoding.evaluation import Decoded, DecodedEvaluation
from traxel.supervised.metrics.decoded import is_decoded
from traxel.supervised.metrics.per_example import bare, default_metrics, whole_set_score
from traxel.supervised.metrics.whole_set import is_matrix
from traxel.supervised.model_check import ModelCheck
from traxel.supervised.sizes import batch_shapes, check_call_fits
from traxel.supervised.task_runner import TaskRunner, named_data
from traxel.supervised.tasks import EvalTask
from traxel.trainer.distributed.devices import Devices, as_key
from traxel.trainer.state import Learner
from traxel.trainer.tracking.curves import EVAL, LOSS, TRAIN_SAMPLE, kind_of
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.stock_metrics import TIMING

EVALUATION_SECONDS = Metric("timing/evaluation", "The seconds that the evaluation took, without compiling.", TIMING)

# With a long queue, the collectives of several CPU devices can wait for each other for good.
_MOST_BATCHES_UNDER_WAY = 8
_MANY_BYTES = 2**28
_N_COPIES = 3  # Of the rows: by batch, joined, and without padding.


class Measurement(NamedTuple):
    metrics: dict[str, float]
    n_examples: int
    matrices: dict[str, npt.NDArray[np.float64]]
    decoded: Decoded | None

    def as_dict(self) -> dict[str, Any]:
        return {"metrics": self.metrics, "n_examples": self.n_examples, "matrices": self.matrices}


class Evaluation:
    """`sample_size` takes a fixed random sample of the examples, or the start of a stream."""

    def __init__(
        self, model: Model, task: EvalTask, examples: Examples, devices: Devices, sample_size: int | None = None
    ) -> None:
        self._model, self.task, self.examples, self._devices = model, task, examples, devices
        limit = sample_size or (task.n_eval_batches and task.n_eval_batches * task.batch_size)
        size = min(filter(None, [task.batch_size, examples.n_examples, limit]))
        self._batch_size = size + -size % devices.count
        self._rows = devices.own_rows(self._batch_size)
        self._open_passes = functools.partial(examples.passes, self._batch_size, limit, bool(sample_size), self._rows)
        self._of_logits = {name: metric for name, metric in task.metrics.items() if not is_decoded(metric)}
        self._decoding: DecodedEvaluation | None = None
        self._measure = devices.jit(self._measure_on_devices)

    @classmethod
    def open(cls, name: str, model: Model, task: EvalTask, devices: Devices, expected: Expected) -> Self:
        examples = open_examples(name, task.labeled_data, expected)
        for setting in ONLY_FOR_TRAINING:
            if (value := getattr(examples.pipeline, setting)) and value != getattr(type(examples.pipeline), setting):
                raise UsageError(f"{setting} would be ignored, since {name} is read once and as it is. Leave it out.")
        return cls(model, task, examples, devices)

    def check(self, model_check: ModelCheck, shapes: Learner) -> None:
        """Refuses data or metrics that do not suit the model, before training rather than after an epoch."""
        examples, batch = self.examples, batch_shapes(self.examples.first, self._batch_size)
        check_batches_fit(examples, self.task.batch_size, self._rows)
        if of_decoded := {name: each for name, each in self.task.metrics.items() if name not in self._of_logits}:
            self._decoding = DecodedEvaluation(of_decoded, examples, model_check)
        with examples.suspecting_batches():
            model_check.hold(examples, self.task.metrics.values(), shapes)
            with model_check.wording_failures(examples):
                traced = self._measure.trace(_network_of(shapes), batch, derive_key(0, "shapes"))
        what = f"Measuring {examples.name} with batch_size={self.task.batch_size:,}"
        check_call_fits(what, traced, self._devices, "Lower it: the result stays the same.")
        # Last, since it reads a whole stream to see that it ends.
        self._one_pass: Pass = self._open_passes()

    def run(self, learner: Learner, key: KeyData) -> Measurement:
        under_way: collections.deque[Tree] = collections.deque()
        measured, numbers, n_examples, n_bytes = [], [], 0, 0
        for batch, real in self._one_pass():
            under_way.append(self._measure(_network_of(learner), self._devices.join_rows(batch), key))
            numbers += [real] if self._decoding else []
            n_examples += len(real)
            if len(under_way) > _MOST_BATCHES_UNDER_WAY:
                measured.append(jax.device_get(under_way.popleft()))
                if (n_bytes := n_bytes + sum(leaf.nbytes for leaf in jax.tree.leaves(measured[-1]))) > _MANY_BYTES:
                    what = f"What the metrics keep of the first {n_examples:,} examples of {self.examples.name}"
                    check_fits_in_memory(what, _N_COPIES * n_bytes, "Set n_eval_batches, or leave roc_auc out.")
        measured += jax.device_get(list(under_way))
        results = {name: self._result(name, [sums[name] for sums, _ in measured]) for name in self._of_logits}
        decoded = None
        if self._decoding:
            decoded = self._decoding.read([rows for _, rows in measured], numbers)
            results |= self._decoding.scores(decoded)
        matrices = {name: results[name] for name, metric in self.task.metrics.items() if is_matrix(metric)}
        scores = {name: float(results[name]) for name in self.task.metrics if name not in matrices}
        return Measurement(scores, n_examples, matrices, decoded)

    def _result(self, name: str, batches: Sequence[Sequence[Any]]) -> npt.NDArray[np.float64]:
        metric = self.task.metrics[name]
        if not any(np.any(batch[0 if whole_set_score(metric) else 1]) for batch in batches):
            raise UsageError(f"The weights of {self.examples.name} are all 0. Check them and id_to_mask.")
        if not (score := whole_set_score(metric)):
            total, weight = np.array(batches, np.float64).sum(axis=0)
            with np.errstate(over="ignore"):
                return np.asarray(getattr(bare(metric), "after_mean", float)(total / weight))
        weights, *columns = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        is_real = weights > 0
        result = score(*(column[is_real] for column in columns), sample_weight=weights[is_real].astype(np.float64))
        if np.ndim(result) and not is_matrix(metric):
            raise UsageError(f"The metric {name!r} must give one number, but gives shape {np.shape(result)}.")
        return np.asarray(result, np.float64)

    def _measure_on_devices(self, learner: Learner, batch: Batch, key: KeyData) -> Tree:
        batch = self._devices.split_batch(batch)
        decoded = self._decoding and self._decoding.decode(learner, batch)
        return steps.measure(self._model, self._of_logits, learner, batch, as_key(key)), decoded


def evaluation_metric(folder: str, name: str) -> Metric:
    """Declares one of an `EvalTask`'s. All but the loss may be undefined without anything being wrong."""
    data = "the evaluation data" if kind_of(folder) == EVAL else "a fixed sample of the training data"
    tag = f"metrics/{name}"
    return Metric(tag, f"The model's {name} on {data}, in evaluation mode.", folder, must_be_finite=tag == LOSS)


def _network_of(learner: Learner) -> Learner:
    return Learner(learner.weights, learner.model_state, ())


def open_evaluations(
    model: Model,
    tasks: Mapping[str, EvalTask],
    runners: Sequence[TaskRunner],
    devices: Devices,
    sample_size: int | None,
    expected: Expected,
) -> dict[str, Evaluation]:
    """Returns them by folder. A training sample has the metrics of the evaluation task that goes with its own."""
    evaluations = {
        f"{prefix}{EVAL}": Evaluation.open(named_data("evaluation", prefix), model, task, devices, expected)
        for prefix, task in tasks.items()
    }
    partners = list(tasks.values()) if len(runners) in (1, len(tasks)) else []
    for index, runner in enumerate(runners if sample_size else ()):
        task = (
            partners[index]
            if partners
            else EvalTask(None, default_metrics(runner.task.loss_fn), runner.task.batch_size)
        )
        evaluations[f"{runner.prefix}{TRAIN_SAMPLE}"] = Evaluation(model, task, runner.examples, devices, sample_size)
    return evaluations
