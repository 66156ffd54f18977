import io
import signal
import subprocess
import sys
import wave

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.plugins.hparams import metadata

from tests.support import events
from tests.support.runs import run_python
from traxel import UsageError
from traxel.jaxboard import SummaryWriter, media

pytestmark = pytest.mark.smoke


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        yield writer


def pictures(folder, tag):
    return [np.array(Image.open(io.BytesIO(event.encoded_image_string))) for event in events.read(folder).Images(tag)]


def test_scalars_of_any_numeric_type_and_the_remembered_step(writer, tmp_path):
    writer.scalar("x", 0.5)
    writer.scalar("x", np.array([3]), step=7)
    writer.scalar("y", jnp.bfloat16(2), step=None)
    writer.scalar("y", True, step=np.int64(2**40))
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
    writer.image("f", [[0.5]]), writer.audio("g", [0.5])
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


def test_histogram_drops_and_reports_non_finite_values(writer, tmp_path, caplog):
    writer.histogram("h", [1, 2, np.nan, np.inf], bins=2)
    stored = events.read(tmp_path).Histograms("h")[0].histogram_value
    assert (stored.num, stored.min, stored.max, stored.sum, stored.sum_squares) == (2, 1, 2, 3, 5)
    assert (list(stored.bucket_limit), list(stored.bucket)) == ([1.5, 2], [1, 1])
    assert "dropped 2 non-finite" in caplog.text


@pytest.mark.parametrize(("values", "count"), [([], 0), ([np.nan], 0), ([4, 4], 2), (jnp.ones(3, jnp.bfloat16), 3)])
def test_odd_histograms(writer, tmp_path, values, count):
    writer.histogram("h", values)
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
    content = events.read(tmp_path).SummaryMetadata(metadata.SESSION_START_INFO_TAG).plugin_data.content
    stored = metadata.parse_session_start_info_plugin_data(content).hparams
    values = {name: getattr(value, value.WhichOneof("kind")) for name, value in stored.items()}
    assert values == {"rate": 0.5, "on": True, "none": "None", "widths": "[1, 2]", "env.g": 9}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda w: w.scalar("x", [1, 2]), "one number"),
        (lambda w: w.image("x", np.zeros((3, 84, 84))), "channel-first"),
        (lambda w: w.images("x", np.zeros((5, 2, 2)), rows=2, cols=2), "5 images do not fit"),
        (lambda w: w.audio("x", np.zeros((9, 2))), "one channel"),
        (lambda w: w.histogram("x", [1], bins=[2, 1]), "rising edges"),
        (lambda w: w.plot("x", [1, 2]), "Matplotlib figure"),
        (lambda w: (w.close(), w.close(), w.scalar("x", 1)), "closed"),
    ],
)
def test_bad_input(writer, write, message):
    with pytest.raises(UsageError, match=message):
        write(writer)
