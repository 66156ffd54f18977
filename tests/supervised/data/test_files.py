"""Data files that are damaged, that change in mid-run, or that lie in folders."""

import bz2
import gzip
import lzma
import struct

import numpy as np
import pytest

from tests.supervised.data.test_sources import INPUTS, LABELS, batches
from tests.support.networks import SCALE
from tests.support.runs import assert_identical, blobs
from traxel import RunError, UsageError
from traxel.supervised import Loop, Pipeline, TrainTask, read_idx, text_files
from traxel.supervised.data.labeled_data import open_examples


@pytest.fixture
def little_memory(monkeypatch):
    """Every file is then too large to load or to copy."""
    monkeypatch.setattr("traxel.supervised.data.files.reading.host_memory", lambda: 0)
    monkeypatch.setattr("traxel.supervised.data.sources.mapped.MAX_BYTES_COPIED", 0)


def from_npz(path, inputs, labels):
    np.savez(path / "set.npz", inputs=inputs, targets=labels)
    return path / "set.npz"


def from_npz_by_rows(path, inputs, labels):
    return Pipeline(from_npz(path, inputs, labels), preprocess=lambda row: row)


def from_idx(path, inputs, labels):
    (path / "set.idx").write_bytes(struct.pack(">4B2I", 0, 0, 0x0D, 2, *inputs.shape) + inputs.astype(">f4").tobytes())
    return read_idx(path / "set.idx"), labels


def from_own_map(path, inputs, labels):
    np.save(path / "set.npy", np.concatenate([inputs[:1], inputs]))
    return np.load(path / "set.npy", mmap_mode="r")[1:], labels


WRITERS = [from_npz, from_npz_by_rows, from_idx, from_own_map]


@pytest.mark.parametrize("write", WRITERS)
def test_a_file_that_fits_in_memory_may_be_rewritten_in_mid_run(tmp_path, write):
    examples = open_examples("the data", write(tmp_path, INPUTS, LABELS))
    write(tmp_path, -INPUTS, LABELS)
    assert_identical(next(examples.from_position(0, 0, 4, slice(0, 4))), batches((INPUTS, LABELS), 1)[0])


@pytest.mark.parametrize("write", WRITERS)
def test_a_mapped_file_that_changes_stops_the_run_with_the_cause(tmp_path, little_memory, write):
    data = write(tmp_path, INPUTS, LABELS)
    with Loop(SCALE, TrainTask(data, lambda outputs, targets: outputs.sum(axis=1))) as loop:
        next(tmp_path.iterdir()).write_bytes(b"")
        with pytest.raises(RunError, match=r"set\.\w+ was changed while the run was reading from it"):
            loop.run(1)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
@pytest.mark.parametrize("write", WRITERS)
def test_a_mapped_file_gives_the_batches_of_its_arrays(tmp_path, little_memory, write, layout):
    assert_identical(batches(write(tmp_path, layout(INPUTS), LABELS), 3), batches((INPUTS, LABELS), 3))


def test_a_compressed_file_that_is_too_large_to_load_is_unpacked_to_the_disk(tmp_path, little_memory):
    np.savez_compressed(tmp_path / "set.npz", inputs=np.asfortranarray(INPUTS), targets=LABELS)
    assert_identical(batches(tmp_path / "set.npz", 3), batches((INPUTS, LABELS), 3))


def test_a_map_keeps_its_data_when_another_file_takes_its_name(tmp_path, little_memory):
    data = from_own_map(tmp_path, INPUTS, LABELS)
    np.save(tmp_path / "new.npy", np.zeros((11, 4), np.float32))
    (tmp_path / "new.npy").replace(tmp_path / "set.npy")
    assert_identical(batches(data, 3), batches((INPUTS, LABELS), 3))


def test_a_zeroed_block_in_a_file_is_refused(tmp_path):
    path = from_npz(tmp_path, *blobs(2000))
    whole = path.read_bytes()
    path.write_bytes(whole[:8192] + bytes(4096) + whole[12288:])
    with pytest.raises(UsageError, match=r"Cannot read .*set\.npz: it is damaged .*CRC"):
        batches(path, 1)


def text_of(paths, **options):
    return bytes(text_files(paths, 1, eval_fraction=0, **options).train_data[0].ravel()).decode()


def test_a_folder_gives_its_packed_texts_and_those_of_linked_folders_once(tmp_path):
    folder, elsewhere = tmp_path / "books", tmp_path / "elsewhere"
    (folder / "e").mkdir(parents=True)
    elsewhere.mkdir()
    files = {
        "a.txt": b"a",
        "a.txt.gz": gzip.compress(b"a"),
        "b.TXT.gz": gzip.compress(b"b"),
        "c.txt.bz2": bz2.compress(b"c"),
        "e/e.txt.xz": lzma.compress(b"e"),
        "f.txt": b"f",
        "f.txt.gz": gzip.compress(b"g"),
        "notes.md": b"?",
        "../elsewhere/d.txt": b"d",
        "../outside.txt": b"?",
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    for name, target in {"d": elsewhere, "a-again": folder / "e", "e/back": folder, "up": tmp_path}.items():
        (folder / name).symlink_to(target)
    assert text_of(folder) == "abcdefg"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: (folder / "b.txt.zst").write_bytes(b"?"), r"b\.txt\.zst: only gzip, bzip2 and xz"),
        (lambda folder: (folder / "more").symlink_to(folder / "unmounted"), "more is a link to .*unmounted"),
        (lambda folder: (folder / "b.txt.xz").write_bytes(lzma.compress(b"b")[:-20]), r"b\.txt\.xz: it is damaged"),
    ],
)
def test_text_that_cannot_be_read_is_never_left_out(tmp_path, make, message):
    (tmp_path / "a.txt").write_text("a")
    make(tmp_path)
    with pytest.raises(UsageError, match=message):
        text_of(tmp_path)


def test_a_byte_order_mark_or_the_setting_names_the_encoding(tmp_path):
    (tmp_path / "a.txt").write_text("naïve ", "utf-16")
    (tmp_path / "b.txt").write_text("café", "cp1252")
    assert text_of(tmp_path, encoding="cp1252") == "naïve café"
    with pytest.raises(UsageError, match=r"b\.txt as utf-8.* set encoding, such as 'cp1252'"):
        text_of(tmp_path)
