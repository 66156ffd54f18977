"""A run goes on only with the data that it had, wherever that lies by now."""

import itertools
import shutil

import google_crc32c
import numpy as np
import pytest

from tests.support.networks import SCALE
from tests.support.runs import REPOSITORY, blobs, files_of, record_of, small_loop
from traxel import UsageError
from traxel.supervised import EvalTask, Loop, Pipeline, TrainTask, l2_loss, text_files
from traxel.supervised.data.labeled_data import open_examples

X = np.linspace(0, 1, 600)
Y, OTHER_Y = 2 * X, 2 * X + (np.arange(600) == 433)


def in_file(y, path):
    np.savez(path, inputs=X, targets=y)
    return path


def as_text(y, path):
    path.write_text("".join(chr(97 + int(value)) for value in y))
    return text_files(path, 8, eval_fraction=0).train_data


SOURCES = {
    "arrays": lambda y, path: (X, y),
    "weights": lambda y, path: (X, X, y),
    "file": in_file,
    "file-by-rows": lambda y, path: Pipeline(in_file(y, path), preprocess=dict),
    "list": lambda y, path: list(zip(X, y, strict=True)),
    "preprocess": lambda y, path: Pipeline(range(600), preprocess=lambda n: (X[n], y[n])),
    "generator": lambda y, path: lambda: zip(X, y, strict=True),
    "iterator": lambda y, path: itertools.cycle(zip(X, y, strict=True)),
    "batches": lambda y, path: Pipeline([(X[:500], y[:500]), (X[500:], y[500:])], is_batched=True),
    "text": as_text,
}


def fingerprint(data):
    return open_examples("the data", data).fingerprint


def run(folder, steps, data=(X, Y), eval_data=(X, Y), **settings):
    with Loop(SCALE, TrainTask(data, l2_loss), EvalTask(eval_data, [l2_loss]), folder, **settings) as loop:
        loop.run_until(steps)
    return loop


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_one_changed_value_shows_and_another_place_does_not(tmp_path, make):
    first, moved, other = (fingerprint(make(y, tmp_path / f"{n}.npz")) for n, y in enumerate([Y, Y.copy(), OTHER_Y]))
    assert first == moved != other


def test_the_fingerprint_is_of_the_values_that_training_sees(tmp_path):
    inputs, labels = np.arange(6.0).reshape(3, 2), np.arange(3)
    np.savez_compressed(tmp_path / "set.npz", inputs=np.asfortranarray(inputs, ">f4"), targets=labels)
    stored = b"(3, 2)" + inputs.astype("f4").tobytes() + b"(3,)" + labels.astype("i4").tobytes()
    assert fingerprint((inputs, labels)) == fingerprint(tmp_path / "set.npz") == f"{google_crc32c.value(stored):08x}"


def test_a_huge_dataset_is_sampled_from_end_to_end():
    looked_up = []
    data = Pipeline(range(10**12), preprocess=lambda n: looked_up.append(n) or (0.0, 0))
    assert fingerprint(data) != fingerprint(Pipeline(range(10**12 + 1), preprocess=lambda n: (0.0, 0)))
    assert (len(looked_up) < 200, max(looked_up)) == (True, 10**12 - 1)


def test_a_huge_file_is_sampled_from_end_to_end(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(2**28, 2**10))  # It takes no room on the disk.
    before = fingerprint((rows, rows[:, 0]))
    rows[-1, -1] = 1
    assert fingerprint((rows, rows[:, 0])) != before


@pytest.mark.parametrize("steps", [2, 4], ids=["finished", "resumed"])
@pytest.mark.parametrize(("argument", "name"), [("data", "training"), ("eval_data", "evaluation")])
def test_other_data_is_refused_until_it_is_allowed(tmp_path, argument, name, steps):
    path, folder = in_file(Y, tmp_path / "set.npz"), tmp_path / "run"
    run(folder, 2, **{argument: path})
    before = files_of(folder)
    with pytest.raises(UsageError, match=f"the {name} data.*allow_new_data=True"):
        run(folder, steps, **{argument: in_file(OTHER_Y, path)})
    assert files_of(folder) == before
    changes = run(folder, 4, **{argument: path}, allow_new_data=True).changes
    assert (2, f"the {name} data") in [change[:2] for change in changes]


def test_a_run_from_before_fingerprints_refuses_data_of_another_size(tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests" / "trainer" / "formats" / "1" / "loop", tmp_path / "run")
    with pytest.raises(UsageError, match=r"100 examples in the training data, which now has 90.*allow_new_data"):
        small_loop(folder, task={"labeled_data": blobs(90)})


def test_data_that_has_moved_resumes(tmp_path):
    run(tmp_path / "run", 2, in_file(Y, tmp_path / "set.npz"))
    assert run(tmp_path / "run", 4, (tmp_path / "set.npz").rename(tmp_path / "moved.npz")).changes == []


def test_random_lookups_are_refused_where_a_resume_is_promised(tmp_path, messages):
    rng = np.random.default_rng(0)
    data = Pipeline(range(9), preprocess=lambda n: (rng.normal(), 0.0))
    assert run(None, 2, data).step == 2
    with pytest.raises(UsageError, match=r"differ each time they are read.*augment.*allow_new_data=True"):
        run(tmp_path / "run", 2, data)
    assert not (tmp_path / "run").exists()
    for steps in (2, 4):
        run(tmp_path / "run", steps, data, allow_new_data=True)
    assert record_of(tmp_path / "run")["step"] == 4
    assert messages.text.count("The resume is inexact: the examples of the training data differ") == 1
