"""Data frames, and files that hold several sets."""

import numpy as np
import pytest

from tests.supervised.data.test_sources import INPUTS, LABELS, batches
from tests.support.runs import assert_identical
from traxel import UsageError, load_model
from traxel.models import MLP
from traxel.supervised import EvalTask, Loop, Pipeline, TrainTask, cross_entropy

pandas = pytest.importorskip("pandas")

# Its index is what a split into training and test data leaves: no row has the label 0.
FRAME = pandas.DataFrame({"size": LABELS / 2, "kind": list("abababbbab"), "label": LABELS}, index=range(30, 20, -1))
DUMMIES = pandas.get_dummies(FRAME.drop(columns="label"))
MATRIX = np.array([[n / 2, kind == "a", kind == "b"] for n, kind in enumerate("abababbbab")])


@pytest.mark.parametrize(
    ("data", "inputs"),
    [
        ((DUMMIES, FRAME["label"]), MATRIX),
        ((DUMMIES.convert_dtypes(), FRAME["label"].astype("category")), MATRIX),
        ((DUMMIES.to_numpy(), LABELS), MATRIX),
        (Pipeline((DUMMIES, FRAME["label"]), preprocess=lambda pair: pair), MATRIX),
        (Pipeline(FRAME, ["size", "label"], "label"), {"size": LABELS / 2, "label": LABELS}),
        (Pipeline(FRAME.assign(vector=list(INPUTS)), "vector", "label"), INPUTS),
        (Pipeline(FRAME, preprocess=lambda row: (ord(row["kind"]), row["label"])), (97 + MATRIX[:, 2]).astype(int)),
        (Pipeline(DUMMIES.assign(y=LABELS), preprocess=lambda row: (list(row.values())[:3], row["y"])), MATRIX),
        (Pipeline(FRAME["label"], preprocess=lambda n: (INPUTS[n], n)), INPUTS),
    ],
    ids=["dummies", "nullable", "objects", "rows", "keys", "vectors", "preprocess", "in-order", "series"],
)
def test_a_data_frame_gives_the_batches_of_its_arrays(data, inputs):
    assert_identical(batches(data, 3), batches((inputs, LABELS), 3))


@pytest.mark.parametrize(
    ("data", "frame", "arrays"),
    [
        ((DUMMIES, LABELS), DUMMIES, MATRIX),
        (Pipeline(FRAME, ["size", "label"], "label"), FRAME, {"size": LABELS / 2, "label": LABELS}),
    ],
    ids=["matrix", "keys"],
)
def test_a_model_predicts_from_the_frame_that_it_was_trained_on(tmp_path, data, frame, arrays):
    with Loop(MLP((10,)), TrainTask(data), None, tmp_path) as loop:
        loop.run(1)
        expected = loop.predict(arrays)
        np.testing.assert_array_equal(loop.predict(frame), expected)
    np.testing.assert_allclose(load_model(tmp_path)(frame), expected, atol=1e-6)


def test_columns_go_by_their_names_wherever_a_frame_is_given(tmp_path):
    shuffled = DUMMIES[["kind_b", "size", "kind_a"]]
    evaluations = [EvalTask((frame, LABELS), {"loss": cross_entropy}) for frame in (shuffled, MATRIX)]
    with Loop(MLP((10,)), TrainTask((DUMMIES, LABELS)), evaluations, tmp_path) as loop:
        loop.run(1)
        first, second = loop.evaluate().values()
        np.testing.assert_array_equal(loop.predict(shuffled), loop.predict(MATRIX))
    model = load_model(tmp_path)
    np.testing.assert_array_equal(model(shuffled), model(MATRIX))
    assert first == second == pytest.approx(model.evaluate((shuffled, LABELS))["loss"])
    with pytest.raises(UsageError, match=r"lacks \['kind_a'\], and adds \['kind_c'\]"):
        model(DUMMIES.rename(columns={"kind_a": "kind_c"}))


def test_a_stream_of_data_frames_is_cut_anew():
    chunks = Pipeline(lambda: iter([FRAME[:3], FRAME[3:]]), "size", "label", is_batched=True)
    assert_identical(batches(chunks, 3), batches(Pipeline((LABELS / 2, LABELS), shuffle=False), 3))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((FRAME, LABELS), "inputs of the data, in column 'kind', must be an array of numbers"),
        ((DUMMIES.assign(size=DUMMIES["size"].where(LABELS != 7)), LABELS), "not finite in example 7"),
        (FRAME, "no 'inputs' in the data, only size, kind, label"),
    ],
)
def test_what_is_wrong_with_a_data_frame_is_named(data, message):
    with pytest.raises(UsageError, match=message):
        batches(data, 1)


@pytest.fixture
def mnist(tmp_path):
    """Laid out as Keras's is, with what else people put into such a file."""
    sets = {"x_train": 2 * INPUTS, "y_train": LABELS, "x_test": INPUTS[:3], "y_test": LABELS[:3]}
    np.savez(tmp_path / "mnist.npz", **sets, version=2, names=np.array([{}, None]))
    return tmp_path / "mnist.npz"


KEYS = {"input_key": "x_train", "target_key": "y_train"}


@pytest.mark.parametrize(
    "options",
    [
        {"preprocess": lambda row: (row["x_train"] / 2, row["y_train"])},
        {"preprocess": lambda row: (row["x_train"] / 2, row["y_train"]), **KEYS},
        {"preprocess": lambda row: {**row, "x_train": row["x_train"] / 2}, **KEYS},
        {"preprocess": lambda row: (row.pop("x_train") / 2, row.get("y_train"))},
        {"preprocess": lambda row: {"inputs": row["x_train"] / 2, "targets": row["y_train"]}},
    ],
)
def test_preprocess_takes_one_set_out_of_a_file_of_several(mnist, options):
    assert_identical(batches(Pipeline(mnist, **options), 3), batches((INPUTS, LABELS), 3))


def test_buckets_pass_over_the_unused_columns_too(mnist):
    (batch,) = batches(Pipeline(mnist, "x_test", "y_test", bucket_boundaries=4, shuffle=False), 1, size=3)
    assert batch.inputs.tolist() == INPUTS[:3].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocess": lambda row: (row["x_train"], row["y_test"])}, r"lengths \[10, 3\]"),
        ({"preprocess": lambda row: (row["x_train"], row["names"])}, "'names' in .* holds pickled objects"),
        ({"preprocess": lambda row: (row["x"], row["y"])}, "preprocess fails on example 0 .*KeyError: 'x'"),
        ({"preprocess": lambda row: (row["x_train"], 0), **KEYS}, "would be ignored"),
    ],
)
def test_columns_that_do_not_make_a_set_are_refused(mnist, options, message):
    with pytest.raises(UsageError, match=message):
        batches(Pipeline(mnist, **options), 1)
