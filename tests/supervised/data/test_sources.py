"""Every kind of source gives the same examples, in an order that depends only on the seed and the position."""

import gzip
import itertools
import struct
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.runs import assert_identical, blobs, small_loop
from traxel import UsageError
from traxel.models import MLP
from traxel.supervised import (
    EvalTask,
    Loop,
    Pipeline,
    TrainTask,
    accuracy,
    fashion_mnist,
    l2_loss,
    read_idx,
    shift_and_flip,
)
from traxel.supervised.data.examples.order import Order
from traxel.supervised.data.feed import Feed
from traxel.supervised.data.labeled_data import open_examples

pytestmark = pytest.mark.usefixtures("flags_for_tensorflow")

INPUTS, LABELS = np.arange(40, dtype=np.float32).reshape(10, 4), np.arange(10)
ROWS = list(zip(INPUTS, LABELS, strict=True))


def batches(data, n, size=4, seed=0, position=0):
    feed = Feed(open_examples("the data", data), size, seed, position, slice(0, size))
    try:
        return [feed.take() for _ in range(n)]
    finally:
        feed.close()


def labels(*arguments, **options):
    return np.concatenate([batch.targets for batch in batches(*arguments, **options)]).tolist()


def saved(save, path):
    save(path, x=np.asfortranarray(INPUTS), y=LABELS.astype(">i8"))
    return Pipeline(path, "x", "y")


def hugging_face(path):
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": INPUTS.tolist(), "label": LABELS.tolist()})
    return Pipeline(dataset, "x", "label")


def pytorch(path):
    torch = pytest.importorskip("torch")
    return torch.utils.data.TensorDataset(torch.tensor(INPUTS), torch.tensor(LABELS))


def tf_data():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((INPUTS, LABELS))


@pytest.mark.parametrize(
    "make",
    [
        lambda path: ROWS,
        lambda path: {"inputs": INPUTS.tolist(), "targets": LABELS},
        lambda path: Pipeline(range(10), preprocess=ROWS.__getitem__),
        lambda path: saved(np.savez, path),
        lambda path: saved(np.savez_compressed, path),
        pytest.param(hugging_face, marks=pytest.mark.slow),
        pytest.param(pytorch, marks=pytest.mark.slow),
        pytest.param(lambda path: pytest.importorskip("grain").MapDataset.source(ROWS), marks=pytest.mark.slow),
    ],
)
def test_random_access_sources_equal_arrays(tmp_path, make):
    assert_identical(batches(make(tmp_path / "set.npz"), 4, position=6), batches((INPUTS, LABELS), 4, position=6))


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: iter(ROWS),
        lambda: itertools.cycle(ROWS),
        lambda: Pipeline(lambda: iter([(INPUTS[:3], LABELS[:3]), (INPUTS[3:], LABELS[3:])]), is_batched=True),
        lambda: Pipeline([(INPUTS[:3], LABELS[:3]), (INPUTS[3:], LABELS[3:])], is_batched=True),
        pytest.param(tf_data, marks=pytest.mark.slow),
        pytest.param(lambda: Pipeline(tf_data().batch(3).repeat(), is_batched=True), marks=pytest.mark.slow),
    ],
)
def test_a_stream_is_skipped_forward_and_says_so(make, messages):
    assert labels(make(), 2, position=17) == [7, 8, 9, 0, 1, 2, 3, 4]
    assert "Skipping 17 examples of the data" in messages.text


@given(n=st.integers(1, 40), sizes=st.lists(st.integers(1, 50), min_size=1, max_size=8), seed=st.integers(0, 9))
def test_each_pass_holds_each_example_once_however_it_is_batched(n, sizes, seed):
    starts = np.cumsum([0, *sizes]).tolist()
    seen = np.concatenate([Order(n, seed).take(at, size) for at, size in zip(starts, sizes, strict=False)])
    np.testing.assert_array_equal(seen, Order(n, seed).take(0, sum(sizes)))
    assert all(sorted(seen[at : at + n]) == list(range(n)) for at in range(0, len(seen) - n + 1, n))


@pytest.mark.parametrize("n", [50, 300_001])
def test_each_pass_and_seed_has_its_own_order(n):
    passes = [Order(n, seed).take(at, n) for seed in (0, 1) for at in (0, n)]
    assert len({tuple(order[:9]) for order in passes}) == 4
    np.testing.assert_array_equal(np.sort(passes[-1]), np.arange(n))


def test_a_huge_dataset_resumes_without_reading_what_went_before():
    looked_up = []
    source = Pipeline(range(10**12), preprocess=lambda n: looked_up.append(n) or ([0.0], 0), n_prefetched_batches=0)
    batches(source, 1, position=10**11)
    assert len(looked_up) < 200


def test_a_file_larger_than_memory_is_never_read_whole(tmp_path):
    path, n = tmp_path / "images", 2**28
    with path.open("wb") as file:
        file.write(struct.pack(">4B2I", 0, 0, 8, 2, n, 2**10))
        file.truncate(12 + n * 2**10)  # 256 GiB that take no room on the disk.
    tracemalloc.start()
    images = read_idx(path)
    (batch,) = batches((images, images[:, 0]), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (batch.inputs.shape, peak < 10**8) == ((4, 1024), True)


SENTENCES = [(np.full(1 + n % 7, n + 1), np.full(1 + n % 7, n + 1)) for n in range(48)]


@pytest.mark.parametrize("source", [SENTENCES, lambda: iter(SENTENCES)], ids=["list", "stream"])
def test_buckets_pad_little_lose_nothing_and_resume(source):
    data = Pipeline(source, bucket_boundaries=(2, 4, 8), pool_size=24, shuffle=True)
    whole = batches(data, 12)
    assert {batch.inputs.shape[1] for batch in whole} == {2, 4, 8}
    assert all(((batch.targets > 0) == batch.weights).all() for batch in whole)
    assert sorted(row[0] for batch in whole for row in batch.targets) == list(range(1, 49))
    assert_identical(batches(data, 5, position=28), whole[7:])


def test_augmentation_depends_on_seed_and_position_and_runs_in_the_background():
    threads = set()

    def add_noise(inputs, targets, rng):
        threads.add(threading.current_thread())
        return inputs + rng.normal(), targets

    data = Pipeline((np.zeros((4, 1)), LABELS[:4]), augment=add_noise)
    assert_identical(batches(data, 3)[2], batches(data, 1, position=8)[0])
    assert len({batch.inputs[0, 0] for seed in (0, 1) for batch in batches(data, 2, seed=seed)}) == 4
    assert threading.current_thread() not in threads


def test_shift_and_flip_moves_a_dot_to_every_place_within_reach():
    images = np.zeros((300, 1, 5, 9), np.uint8)
    images[:, 0, 2, 1] = 1
    moved, _ = shift_and_flip(images, None, np.random.default_rng(0), max_shift=1)
    assert {(y, x) for *_, y, x in np.argwhere(moved)} == set(itertools.product([1, 2, 3], [0, 1, 2, 6, 7, 8]))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_files(tmp_path, pack):
    images = struct.pack(">4B3I", 0, 0, 8, 3, 2, 1, 2) + bytes([0, 51, 102, 255])
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(pack(images))
        (tmp_path / f"{split}-labels.idx1-ubyte").write_bytes(pack(struct.pack(">4BI2B", 0, 0, 8, 1, 2, 9, 4)))
    pixels, classes = fashion_mnist(tmp_path).eval_data
    assert (pixels.ravel().tolist(), classes.tolist()) == (pytest.approx([0, 0.2, 0.4, 1]), [9, 4])
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(pack(images[:-1]))
    with pytest.raises(UsageError, match=r"train-images.* should hold 4 bytes .* only 3"):
        fashion_mnist(tmp_path)


def spoiled(number, example):
    rows = list(zip(*blobs(), strict=True))
    rows[number] = example
    return rows


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (spoiled(70, (np.zeros(5), 0)), r"Example 70 of the training data has shapes \(\[5\]"),
        (spoiled(70, (np.zeros(4), 3)), "Example 70 of the training data has label 3"),
        (spoiled(70, (np.zeros(4), 0.5)), "do not fit int32 in example 70"),
        (lambda: iter(spoiled(70, (np.full(4, np.inf), 0))), "not finite in example 70"),
        (Pipeline(range(100), preprocess=lambda n: (np.ones(4) * (1 / (n - 70)), 0)), "preprocess fails on example 70"),
        (iter(spoiled(0, (np.zeros(4), 0))), "my_generator, not my_generator"),
        ({"input": INPUTS, "targets": LABELS}, "no 'inputs' in the training data.*Did you mean 'input'"),
        (Pipeline(blobs(), pool_size=5), "pool_size would be ignored"),
        (Pipeline(blobs(), augment=lambda x, y, rng: (x[:, :2], y)), "augment turns inputs"),
        ("absent.npz", "Cannot read absent.npz"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(UsageError, match=message), small_loop(task={"labeled_data": data}) as loop:
        loop.run(14)


PLAIN_MATRIX = lambda key, x: np.zeros((4, 3)), lambda weights, x: x.reshape(len(x), -1) @ weights


def endless_batches():
    while True:
        yield blobs(16)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (lambda: {"tasks": TrainTask(endless_batches())}, "training"),
        (lambda: {"tasks": TrainTask(endless_batches, l2_loss)}, "training"),
        (lambda: {"tasks": TrainTask([blobs(16)] * 3 + [blobs(5)])}, "training"),
        (lambda: {"tasks": TrainTask(endless_batches), "model": PLAIN_MATRIX}, "training"),
        (lambda: {"tasks": TrainTask(blobs()), "eval_tasks": EvalTask(endless_batches(), [accuracy])}, "evaluation"),
    ],
)
def test_batches_that_are_given_as_examples_are_pointed_to_is_batched(options, name):
    with pytest.raises(
        UsageError, match=f"^The first item of the {name} data looks like a batch of 16.*is_batched=True"
    ):
        Loop(**{"model": MLP((3,))} | options())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_boundaries": 10**12}, "last of bucket_boundaries, 1,000,000,000,000, takes"),
        ({"bucket_boundaries": 8, "pool_size": 10**12}, "pool_size=1,000,000,000,000 takes"),
        ({"bucket_boundaries": 8, "n_prefetched_batches": 10**12}, "n_prefetched_batches=1,000,000,000,000 .* takes"),
    ],
)
def test_a_pipeline_that_memory_cannot_hold_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Loop(MLP((64,)), TrainTask(Pipeline(SENTENCES, **options)))
