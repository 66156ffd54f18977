"""The metrics of classifiers and regressions equal scikit-learn's."""

import functools
import json

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as sk

import traxel
from tests.support import events
from tests.support.networks import SCALE
from tests.support.runs import run_python
from traxel import UsageError, models, supervised
from traxel.supervised import EvalTask, Loop, Pipeline, TrainTask

RNG = np.random.default_rng(0)
N = 101
# Rounded, so that scores tie. Class 3 is never true, but is predicted.
LOGITS, LABELS, WEIGHTS = RNG.normal(size=(N, 4)).round(1), RNG.integers(3, size=N), RNG.integers(1, 4, N) / 2
LOGITS = (LOGITS + np.eye(4)[LABELS]).astype(np.float32)
PREDICTED, IS_ONE = LOGITS.argmax(axis=1), (LABELS == 1).astype(int)
OF_CLASSES = [supervised.precision, supervised.recall, supervised.macro_f1]


def evaluate(data, metrics, batch_size=16):
    """The inputs are the outputs."""
    task = TrainTask(([0.0], [0.0]), supervised.l2_loss, batch_size=4)
    with Loop(SCALE, task, EvalTask(data, metrics, batch_size)) as loop:
        return list(loop.evaluate().values())


def of_classes(true, predicted, weights, average):
    options = {"sample_weight": weights, "zero_division": 0}
    ratios = [score(true, predicted, average=average, **options) for score in (sk.precision_score, sk.recall_score)]
    return [*ratios, sk.f1_score(true, predicted, average="macro", **options)]


def on_four_classes(batch_size):
    top_2 = functools.partial(supervised.top_k_accuracy, k=2)
    return evaluate((LOGITS, LABELS, WEIGHTS), [*OF_CLASSES, top_2], batch_size)


FOUR_CLASSES = [
    *of_classes(LABELS, PREDICTED, WEIGHTS, "macro"),
    sk.top_k_accuracy_score(LABELS, LOGITS, k=2, sample_weight=WEIGHTS, labels=range(4)),
]


@pytest.mark.parametrize("batch_size", [7, 256])
def test_several_classes_at_any_batch_size(batch_size):
    assert on_four_classes(batch_size) == pytest.approx(FOUR_CLASSES)


def on_three_classes():
    data = LOGITS[:, :3] + np.linspace(0, 1e-2, 3 * N).reshape(N, 3) ** 0.5, np.eye(3)[LABELS], WEIGHTS
    expected = sk.roc_auc_score(LABELS, special.softmax(data[0], axis=1), multi_class="ovr", sample_weight=WEIGHTS)
    return [*evaluate(data, [supervised.roc_auc]), expected]


def on_two_targets():
    outputs, targets = LOGITS[:, :2] + 1000, LOGITS[:, 2:] / 2 + LOGITS[:, :2] + 1000
    expected = [score(targets, outputs, sample_weight=WEIGHTS) for score in (sk.r2_score, sk.mean_absolute_error)]
    return evaluate((outputs, targets, WEIGHTS), [supervised.r2, supervised.mean_absolute_error]), expected


@pytest.mark.slow
def test_on_four_devices():
    code = f"import jax, json; from {__name__} import *\n"
    code += "print(json.dumps([jax.device_count(), on_four_classes(7), on_three_classes(), on_two_targets()]))"
    n_devices, classes, area, errors = json.loads(run_python(code, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu"))
    assert (n_devices, classes) == (4, pytest.approx(FOUR_CLASSES))
    assert (area[0], errors[0]) == (pytest.approx(area[1]), pytest.approx(errors[1], rel=1e-4))


def test_roc_auc_of_several_classes_and_the_errors_of_a_regression():
    (area, expected_area), (errors, expected_errors) = on_three_classes(), on_two_targets()
    assert (area, errors) == (pytest.approx(expected_area), pytest.approx(expected_errors, rel=1e-4))


@pytest.mark.parametrize(
    "outputs",
    [LOGITS[:, 1], LOGITS[:, 1:2], np.column_stack([0 * LABELS, LOGITS[:, 1]])],
    ids=["bare", "column", "two"],
)
def test_two_classes_from_one_logit_or_two(outputs):
    expected = of_classes(IS_ONE, (LOGITS[:, 1] > 0).astype(int), WEIGHTS, "binary")
    expected.append(sk.roc_auc_score(IS_ONE, LOGITS[:, 1], sample_weight=WEIGHTS))
    # Scaled so far that the probabilities would round to 0 and 1.
    assert evaluate((64 * outputs, IS_ONE, WEIGHTS), [*OF_CLASSES, supervised.roc_auc]) == pytest.approx(expected)


@pytest.mark.parametrize("is_padded", [False, True])
def test_each_token_is_a_row_and_padding_is_none(is_padded):
    logits, labels = LOGITS[:100].reshape(20, 5, 4), LABELS[:100].reshape(20, 5)
    is_real = (np.arange(5) < 2 + np.arange(20)[:, None] % 4) | (not is_padded)
    data = Pipeline((logits, np.where(is_real, labels, -100)), id_to_mask=-100 if is_padded else None)
    expected = of_classes(labels[is_real], logits.argmax(axis=-1)[is_real], None, "macro")
    assert evaluate(data, OF_CLASSES, batch_size=8) == pytest.approx(expected)


def test_undefined_scores():
    assert np.isnan(evaluate((LOGITS[:, 0], 0 * LABELS), [supervised.roc_auc]))
    assert evaluate((LOGITS[:, 0], np.full(N, 0.1), WEIGHTS), [supervised.r2]) == [0]


def test_a_metric_of_your_own_takes_a_function_of_scikit_learn():
    @supervised.whole_set_metric(sk.matthews_corrcoef)
    def correlation(logits, labels):
        return labels, logits.argmax(axis=-1)

    assert evaluate((LOGITS, LABELS), [correlation]) == [pytest.approx(sk.matthews_corrcoef(LABELS, PREDICTED))]


@pytest.mark.parametrize(
    ("data", "metric", "message"),
    [
        ((LOGITS, LABELS), supervised.top_k_accuracy, "k=5 is always 1"),
        ((LOGITS, LABELS + 2), supervised.recall, "has label 4"),
        ((LOGITS[:, 0], LABELS), supervised.roc_auc, "a binary target lies from 0 to 1"),
        ((LOGITS, LABELS), supervised.confusion_matrix, "there would be no score"),
        ((LOGITS, LABELS), supervised.whole_set_metric(np.mean)(lambda x, _: x.sum()), "a row for each of the weights"),
        ((LOGITS, LABELS), supervised.whole_set_metric(lambda x, **_: x)(lambda x, _: x), "must give one number"),
    ],
)
def test_what_cannot_be_scored_is_refused(data, metric, message):
    with pytest.raises(UsageError, match=message):
        evaluate(data, [metric])


def test_it_is_no_loss():
    with pytest.raises(UsageError, match="only for evaluation"):
        TrainTask((LOGITS, LABELS), supervised.macro_f1)


def test_a_run_draws_the_confusion_matrix_and_leaves_label_smoothing_out_of_its_loss(tmp_path):
    data, smoothed = (LOGITS, LABELS), functools.partial(supervised.cross_entropy, label_smoothing=0.5)
    drawn = EvalTask(data, [supervised.confusion_matrix, supervised.macro_f1], export_prefix="more")
    settings = {
        "loss_fn": smoothed,
        "steps": 2,
        "additional_eval_tasks": [drawn],
        "checkpoint_highest": "more/macro_f1",
    }
    loop = supervised.train(tmp_path, models.MLP((4,)), supervised.Inputs(data, data), **settings)
    model = traxel.load_model(tmp_path, step="best")
    probabilities = special.softmax(model(LOGITS).astype(float), axis=1)
    loss = pytest.approx(sk.log_loss(LABELS, probabilities, labels=range(4)))
    assert (loop.history.latest("0/eval", "metrics/loss"), model.evaluate(data)["loss"]) == ((2, loss), loss)
    counts = model.evaluate(data, [supervised.confusion_matrix])["confusion_matrix"]
    assert counts.tolist() == sk.confusion_matrix(LABELS, probabilities.argmax(axis=1)).tolist()
    assert [image.step for image in events.read(tmp_path / "more/eval").Images("metrics/confusion_matrix")] == [2]
