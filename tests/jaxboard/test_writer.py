import functools
import io
import signal
import subprocess
import sys
import threading
import wave
from concurrent.futures import ThreadPoolExecutor

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image

from tests.support import events, real_folders
from tests.support.runs import run_python
from traxel import RunError, UsageError
from traxel.jaxboard import SummaryWriter, media

pytestmark = pytest.mark.smoke


def pictures(folder, tag):
    return [np.array(Image.open(io.BytesIO(event.encoded_image_string))) for event in events.read(folder).Images(tag)]


def test_scalars_of_any_numeric_type_and_the_remembered_step(writer, tmp_path):
    writer.scalar("x", 0.5)
    writer.scalar("x", np.array([3]), step=7)
    writer.scalar("y", jnp.bfloat16(2), step=None)
    writer.scalar("y", True, step=np.int64(2**40))
    writer.flush()
    assert events.scalars(tmp_path) == {"x": [(0, 0.5), (7, 3)], "y": [(7, 2), (2**40, 1)]}


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("raise KeyError", 1), ("os.kill(os.getpid(), 9)", -signal.SIGKILL)]
)
def test_nothing_is_lost_without_close(tmp_path, ending, status):
    code = f"""
import os, sys
from traxel.jaxboard import SummaryWriter
writer = SummaryWriter(sys.argv[1])
for step in range(500):
    writer.scalar("x", step, step)
{ending}
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True).returncode == status
    assert events.scalars(tmp_path)["x"] == [(step, step) for step in range(500)]


def test_imports_neither_tensorflow_nor_jax(tmp_path):
    (tmp_path / "tensorflow.py").write_text("print('tensorflow was imported')")
    code = """
import sys
from traxel import jaxboard
with jaxboard.SummaryWriter("log") as writer:
    writer.scalar("a", 1), writer.text("b", "c"), writer.hparams({"d": 1}), writer.histogram("e", [1])
    writer.image("f", [[0.5]]), writer.audio("g", [0.5]), writer.pr_curve("h", [1], [0.5])
    writer.scalars({"i": [1]}), writer.histograms({"j": [1]}), writer.embedding("k", [[1, 2]]), writer.flush()
print("jax" in sys.modules)
"""
    assert run_python(code, cwd=tmp_path) == "False"


def test_disabled_writer_makes_no_folder(tmp_path):
    with SummaryWriter(tmp_path / "log", enable=False) as writer:
        writer.scalar("x", 1)
        writer.flush()
    assert list(tmp_path.iterdir()) == []


def test_quick_restarts_show_each_step_once_with_the_newest_value(tmp_path):
    for start, end, value in [(0, 150, 1), (101, 180, 2), (121, 200, 3)]:
        with SummaryWriter(tmp_path, start_step=start) as writer:
            for step in range(max(start, 1), end + 1):
                writer.scalar("x", value, step)
    assert events.scalars(tmp_path)["x"] == list(enumerate([1] * 100 + [2] * 20 + [3] * 80, start=1))


@pytest.mark.parametrize("image", [np.uint8([[0, 255, 0]]), [[0.0, 1.2, np.nan]], np.float32([[[-1], [1], [0]]])])
def test_grey_bytes_and_floats_decode_alike(writer, tmp_path, image):
    writer.image("picture", image)
    assert pictures(tmp_path, "picture")[0].tolist() == [[[0, 0, 0], [255, 255, 255], [0, 0, 0]]]


@pytest.mark.parametrize("n_channels", [3, 4])
def test_colours_are_kept(writer, tmp_path, n_channels):
    image = np.random.default_rng(0).integers(256, size=(5, 6, n_channels), dtype=np.uint8)
    writer.image("picture", image)
    np.testing.assert_array_equal(pictures(tmp_path, "picture")[0], image)


@pytest.mark.parametrize(
    ("layout", "grid"),
    [({}, [[1, 2, 3, 4, 5]]), ({"rows": 2}, [[1, 2, 3], [4, 5, 0]]), ({"cols": 2}, [[1, 2], [3, 4], [5, 0]])],
)
def test_images_are_tiled_and_none_is_dropped(writer, tmp_path, layout, grid):
    writer.images("grid", np.arange(1, 6, dtype=np.uint8).reshape(5, 1, 1), **layout)
    assert pictures(tmp_path, "grid")[0][..., 0].tolist() == grid


def test_plot_takes_a_figure_or_pyplot(writer, tmp_path):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    pyplot.figure(figsize=(2, 1), dpi=50, facecolor="red")
    writer.plot("plot", pyplot, step=1)
    writer.plot("plot", Figure(figsize=(1, 1), dpi=20), step=2)
    first, second = pictures(tmp_path, "plot")
    assert (first.shape[:2], first[0, 0, :3].tolist(), second.shape[:2]) == ((50, 100), [255, 0, 0], (20, 20))
    assert pyplot.get_fignums() == []


def test_audio_is_clipped_16_bit_mono(writer, tmp_path):
    writer.audio("sound", [[0.0], [0.25], [-3.0]], sample_rate=8000)
    with wave.open(io.BytesIO(events.read(tmp_path).Audio("sound")[0].encoded_audio_string)) as sound:
        assert (sound.getframerate(), sound.getnchannels()) == (8000, 1)
        assert np.frombuffer(sound.readframes(9), "<i2").tolist() == [0, 8192, -32767]


def test_a_histogram_logs_the_share_that_is_not_finite(writer, tmp_path):
    for step, values in enumerate([[1, 2], [1, 2, np.nan, np.inf], [1, 2]]):
        writer.histogram("h", values, 2, step)
    stored = events.read(tmp_path).Histograms("h")[1].histogram_value
    assert (stored.num, stored.min, stored.max, stored.sum, stored.sum_squares) == (2, 1, 2, 3, 5)
    assert (list(stored.bucket_limit), list(stored.bucket)) == ([1.5, 2], [1, 1])
    assert events.scalars(tmp_path) == {"h/non_finite_share": [(1, 0.5), (2, 0)]}


def test_a_step_in_the_place_of_bins_is_refused_once_it_would_repeat_a_step(writer, tmp_path):
    writer.histogram("h", [1, 2], 100)
    with pytest.raises(UsageError, match=r"'h'.*step 0 already.*`step=`"):
        writer.histogram("h", [1, 2], 30)
    writer.scalar("loss", 1.0, step=5)
    writer.histogram("h", [1, 2], 10)
    assert [event.step for event in events.read(tmp_path).Histograms("h")] == [0, 5]


@pytest.mark.parametrize("step", [0.25, np.float32(0.5), float("nan"), 2**63, "3", [1, 2]])
def test_a_step_that_is_not_whole_is_refused_and_forgotten(writer, tmp_path, step):
    writer.scalar("x", 1, step=jnp.float32(2))
    with pytest.raises(UsageError, match=r"'x'.*whole number"):
        writer.scalar("x", 2, step)
    writer.scalar("y", 3)
    assert events.scalars(tmp_path) == {"x": [(2, 1)], "y": [(2, 3)]}


@pytest.mark.parametrize(
    ("method", "value"),
    [
        ("image", np.float32([[0, 0, 0], [0, 80, 255]])),
        ("image", np.uint16([[0, 9000, 65535]])),
        ("images", np.full((2, 3, 3), 128.0)),
        ("video", np.full((2, 3, 3), 128.0)),
        ("audio", np.float32([0, -9000, 20000])),
    ],
)
def test_media_on_another_scale_are_refused(writer, method, value):
    with pytest.raises(UsageError, match=r"'x'.*most of it would be clipped"):
        getattr(writer, method)("x", value)


@pytest.mark.parametrize("method", ["scalar", "image", "images", "video", "audio", "histogram"])
def test_an_error_about_a_value_names_its_tag(writer, method):
    write = functools.partial(getattr(writer, method), "the tag")
    for value in (None, {"a": 1.0}, [[1.0], [1.0, 2.0]], np.ones((2, 2, 2), complex)):
        with pytest.raises(UsageError, match="'the tag'"):
            write(value)
    with pytest.raises(UsageError, match=r"'the tag'.*traced"):
        jax.eval_shape(write, np.ones((2, 2, 2)))


@pytest.mark.parametrize(("values", "count"), [([], 0), ([np.nan], 0), ([4, 4], 2), (jnp.ones(3, jnp.bfloat16), 3)])
def test_odd_histograms(writer, tmp_path, values, count):
    writer.histogram("h", values)
    writer.flush()
    assert sum(events.read(tmp_path).Histograms("h")[0].histogram_value.bucket) == count


@given(st.lists(st.floats(-1e300, 1e300), min_size=1), st.integers(1, 40) | st.just([-1.0, 0.0, 1.0]))
def test_every_value_lands_in_a_bucket(values, bins):
    assert sum(media.encode_histogram(np.array(values), bins).bucket) == len(values)


def test_text_bytes_tables_and_verbatim(writer, tmp_path):
    writer.text("bytes", "naïve".encode())
    writer.text("table", [["a", "b"], ["c", 4]])
    writer.text("verbatim", "# not a heading\n<b>__x__</b>", markdown=False)
    assert events.texts(tmp_path, "bytes") == ["naïve"]
    table = events.read(tmp_path).Tensors("table")[0].tensor_proto
    assert (list(table.string_val), [d.size for d in table.tensor_shape.dim]) == ([b"a", b"b", b"c", b"4"], [2, 2])
    from tensorboard.plugin_util import markdown_to_safe_html

    shown = markdown_to_safe_html(events.texts(tmp_path, "verbatim")[0])
    assert "# not a heading\n&lt;b&gt;__x__&lt;/b&gt;" in shown


def test_hparams_take_any_value(writer, tmp_path):
    writer.hparams({"rate": np.float32(0.5), "on": True, "none": None, "widths": (1, 2), "env": {"g": 9}})
    widths = {"widths": "[1, 2]", "widths.0": 1, "widths.1": 2}
    assert events.hparams(tmp_path) == {"rate": 0.5, "on": True, "none": "None", "env.g": 9} | widths


def test_each_number_inside_a_value_gets_a_column(writer, tmp_path):
    values = {
        "partial": functools.partial(optax.adamw, weight_decay=0.25),
        "chain": optax.chain(optax.clip_by_global_norm(7.0), optax.sgd(optax.linear_schedule(0.5, 0, 40))),
        "module": nnx.Sequential(nnx.Dropout(0.125)),
        "deep": [{"a": [(3, 4)]}],
    }
    writer.hparams(values)
    expected = {"partial.weight_decay": 0.25, "chain.max_norm": 7, "chain.transition_steps": 40, "deep.0.a.0.1": 4}
    assert events.hparams(tmp_path).items() >= (expected | {"module.layers.0.rate": 0.125}).items()


def test_hparams_hold_no_secret(writer, tmp_path):
    writer.hparams({"api_key": "sesame", "env": {"password": 987654}, "make": functools.partial(dict, password=987654)})
    assert "sesame" not in str(events.hparams(tmp_path))
    assert "987654" not in str(events.hparams(tmp_path))


def test_later_hparams_replace_earlier_ones(writer, tmp_path):
    writer.hparams({"rate": 1})
    writer.scalar("x", 1, step=1)
    with SummaryWriter(tmp_path) as second:
        second.hparams({"rate": 2})
    writer.scalar("x", 2, step=2)  # Its file has been replaced.
    assert (events.hparams(tmp_path), events.scalars(tmp_path)) == ({"rate": 2}, {"x": [(1, 1), (2, 2)]})


@pytest.mark.parametrize("scheme", ["", real_folders.SCHEME, "memory://"])
def test_threads_open_writers_on_one_folder(tmp_path, scheme):
    together = threading.Barrier(4, timeout=60)

    def write(index):
        together.wait()
        with SummaryWriter(f"{scheme}{tmp_path}/log") as writer:
            writer.scalar(f"x{index}", index)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(40)))
    if scheme == "memory://":
        fsspec.filesystem("memory").get(f"{tmp_path}/log", str(tmp_path / "log"), recursive=True)
    assert events.scalars(tmp_path / "log") == {f"x{index}": [(0, index)] for index in range(40)}


FORK = """
import os, signal, sys, threading
from traxel.jaxboard import SummaryWriter
writer = SummaryWriter(sys.argv[1])

def keep_writing():
    while True:
        writer.scalar("parent", 1.0, 0)

threading.Thread(target=keep_writing, daemon=True).start()
for child in range(10):
    if os.fork() == 0:
        signal.alarm(20)
        writer.scalar(f"child_{child}", child, child)
        os._exit(0)
    assert os.wait()[1] == 0
"""


def test_a_child_writes_though_it_was_forked_while_a_thread_wrote(tmp_path):
    run_python(FORK, tmp_path)
    assert events.scalars(tmp_path).items() >= {f"child_{n}": [(n, n)] for n in range(10)}.items()


@pytest.mark.parametrize("scheme", ["", real_folders.SCHEME])
def test_an_exit_handler_writes_and_an_open_writer_loses_nothing(tmp_path, scheme):
    code = """
import atexit, sys, tests.support.real_folders
atexit.register(lambda: writer.scalar("x", 2, 2))
from traxel.jaxboard import SummaryWriter
writer = SummaryWriter(sys.argv[1])
writer.scalar("x", 1, 1)
SummaryWriter(sys.argv[1]).scalar("dropped", 3, 3)
"""
    run_python(code, f"{scheme}{tmp_path}/log")
    assert events.scalars(tmp_path / "log") == {"x": [(1, 1), (2, 2)], "dropped": [(3, 3)]}


def test_summaries_that_cannot_be_sent_at_the_close_are_an_error(tmp_path):
    writer = SummaryWriter(f"{real_folders.SCHEME}{tmp_path}/gone/log")
    writer.scalar("x", 1)
    (tmp_path / "gone").write_text("a file is in the way")
    with pytest.raises(RunError, match="Could not write summaries"):
        writer.close()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda w: w.scalar("x", [1, 2]), "one number"),
        (lambda w: w.image("x", np.zeros((3, 84, 84))), "channel-first"),
        (lambda w: w.images("x", np.zeros((5, 2, 2)), rows=2, cols=2), "5 images do not fit"),
        (lambda w: w.audio("x", np.zeros((9, 2))), "one channel"),
        (lambda w: w.histogram("x", [1], bins=[2, 1]), "rising edges"),
        (lambda w: w.histogram("x", [1], 10**6), "from 1 to 100,000"),
        (lambda w: w.scalar(1.0, "x"), "its tag"),
        (lambda w: w.plot("x", [1, 2]), "Matplotlib figure"),
        (lambda w: (w.close(), w.close(), w.scalar("x", 1)), "closed"),
    ],
)
def test_bad_input(writer, write, message):
    with pytest.raises(UsageError, match=message):
        write(writer)
