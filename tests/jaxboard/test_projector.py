"""Embeddings, as the files that TensorBoard's Projector reads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

from tests.support import real_folders
from traxel import UsageError
from traxel.jaxboard import SummaryWriter

POINTS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def listed(folder):
    config = text_format.Parse((folder / "projector_config.pbtxt").read_text(), ProjectorConfig())
    return {entry.tensor_name: entry for entry in config.embeddings}


def labels_of(folder, name):
    return [line.split("\t") for line in (folder / listed(folder)[name].metadata_path).read_text().splitlines()]


def vectors_of(folder, name):
    return np.loadtxt(folder / listed(folder)[name].tensor_path, np.float32, delimiter="\t")


def test_several_tags_and_steps_and_a_replacement(writer, tmp_path):
    for tag, step, scale in [("a", 1, 1), ("../b & é", 1, 2), ("a", 2, 3), ("a", 1, 4), ("a", 3, 5)]:
        writer.embedding(tag, scale * POINTS, step, every=1 if step < 3 else 2)
    scales = {"../b \\x26 é (step 1)": 2, "a (step 2)": 3, "a (step 1)": 4}
    assert list(listed(tmp_path)) == list(scales)
    for name, scale in scales.items():
        np.testing.assert_array_equal(vectors_of(tmp_path, name), scale * POINTS)


def test_each_label_stays_one_visible_line(writer, tmp_path):
    writer.embedding("one", POINTS, labels=["a\tb", "\r\n", " ", "", "naïve".encode()])
    writer.embedding("named", POINTS[:1], labels={"word": ["a"]})
    writer.embedding("two", POINTS[:2], labels={"a\nb": ["x", 1], "class": np.array([7, 8])})
    assert labels_of(tmp_path, "one (step 0)") == [["a\\tb"], ["\\r\\n"], ["' '"], ["''"], ["naïve"]]
    assert labels_of(tmp_path, "named (step 0)") == [["word", "row"], ["a", "0"]]
    assert labels_of(tmp_path, "two (step 0)") == [["a\\nb", "class"], ["x", "7"], ["1", "8"]]


def test_thumbnails_make_a_square_of_squares(writer, tmp_path):
    writer.embedding("x", POINTS[:3], images=np.uint8([[[1, 2]], [[3, 4]], [[5, 6]]]))
    sprite = listed(tmp_path)["x (step 0)"].sprite
    assert sprite.single_image_dim == [2, 2]
    with Image.open(tmp_path / sprite.image_path) as picture:
        assert np.array(picture)[..., 0].tolist() == [[1, 2, 3, 4], [0] * 4, [5, 6, 0, 0], [0] * 4]


def test_a_rewind_sets_aside_later_embeddings_but_not_those_of_another_library(tmp_path):
    (tmp_path / "projector_config.pbtxt").write_text('embeddings { tensor_name: "theirs" tensor_path: "00009/x.tsv" }')
    with SummaryWriter(tmp_path) as writer:
        for step in (4, 5, 6):
            writer.embedding("x", POINTS, step)
        writer._rewind_embeddings(0)  # A trainer's writer rewinds after it has written.
    dead = listed(tmp_path)["x (step 6)"].tensor_path
    SummaryWriter(tmp_path, start_step=5).close()
    assert list(listed(tmp_path)) == ["theirs", "x (step 4)"]
    (kept,) = tmp_path.glob("embeddings/abandoned.*")
    assert dead in kept.read_text()
    assert (tmp_path / dead).exists()


def test_writers_share_the_config(tmp_path):
    def write(step):
        with SummaryWriter(tmp_path) as writer:
            writer.embedding("x", POINTS, step)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(8)))
    assert len(listed(tmp_path)) == 8


def test_a_url_is_refused(tmp_path):
    with SummaryWriter(f"{real_folders.SCHEME}{tmp_path}") as writer, pytest.raises(UsageError, match=r"'x'.*local"):
        writer.embedding("x", POINTS)


def test_a_damaged_config_is_not_overwritten(writer, tmp_path):
    (tmp_path / "projector_config.pbtxt").write_text("embeddings {")
    with pytest.raises(UsageError, match=r"projector_config\.pbtxt is damaged"):
        writer.embedding("x", POINTS)


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        (POINTS[0], {}, r"\[N, D\]"),
        (POINTS[:, :1], {}, "D of 2 or more"),
        (np.zeros((100_001, 2)), {}, "100,000"),
        ([[1e300, 0]], {}, "finite"),
        (POINTS, {"labels": ["a"]}, "each of 5 vectors"),
        (POINTS, {"labels": "abcde"}, "each of 5 vectors"),
        (POINTS, {"labels": np.ones((5, 2))}, "as a dict"),
        (POINTS, {"images": np.ones((4, 2, 2))}, "5 vectors, but 4 images"),
        (POINTS, {"images": np.ones((5, 1, 3000))}, "8192 pixels"),
    ],
)
def test_bad_input(writer, tmp_path, vectors, options, message):
    with pytest.raises(UsageError, match=f"'x'.*{message}"):
        writer.embedding("x", vectors, **options)
    assert not (tmp_path / "embeddings").exists()
