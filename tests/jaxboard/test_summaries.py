"""Dicts and pytrees, descriptions, wall times, layouts, HParams with metrics, and precision-recall curves."""

import re
from typing import NamedTuple

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from sklearn import metrics
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.util.tensor_util import make_ndarray

from tests.support import events
from traxel import UsageError
from traxel.jaxboard import Band, SummaryWriter, layouts, records

pytestmark = pytest.mark.smoke


class Pair(NamedTuple):
    low: float
    high: float


def summaries(folder):
    return [event for event in records.read_events(folder) if event.summary.value]


def test_scalars_of_a_nested_dict(writer, tmp_path):
    writer.scalars({"loss": 0.5, "n": 3, "huge": -1e300, "vast": 10**400}, 1)
    writer.scalars({"a": {"b": np.int8(1), 7: [2.0, True]}, "c": Pair(3, np.array([4])), "d": None}, prefix="train/")
    nested = {"a/b": 1, "a/7/0": 2, "a/7/1": 1, "c/low": 3, "c/high": 4}
    expected = {"loss": 0.5, "n": 3, "huge": -np.inf, "vast": np.inf} | {f"train/{k}": v for k, v in nested.items()}
    assert events.scalars(tmp_path) == {tag: [(1, value)] for tag, value in expected.items()}
    assert {len(event.summary.value) for event in summaries(tmp_path)} == {1}  # A rewind reads only the first.


def test_a_dict_with_a_bad_value_writes_nothing(writer, tmp_path):
    with pytest.raises(UsageError, match=r"'a/bad'.*one number"):
        writer.scalars({"good": 1.0, "a": {"bad": np.ones(2)}}, 5)
    writer.scalar("x", 1)
    assert events.scalars(tmp_path) == {"x": [(0, 1)]}


class Module(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Param(np.ones(3))])
        self.key = nnx.Variable(jax.random.key(0))


class Layer(equinox.Module):
    weight: np.ndarray
    activation: object


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (lambda: {"a": {"b": np.ones((2, 3)), "c": [1, 2.0]}, "d": [np.ones(4)]}, {"a/b": 6, "a/c": 2, "d/0": 4}),
        (lambda: linen.FrozenDict(kernel=linen.Partitioned(np.ones(3), ("x",))), {"kernel": 3}),
        (Module, {"layers/0": 3}),
        (lambda: nnx.state(Module()), {"layers/0": 3}),
        (lambda: Layer(np.ones(5), jax.nn.relu), {"weight": 5}),
    ],
)
def test_histograms_of_a_pytree(writer, tmp_path, make, sizes):
    writer.histograms(make(), 4, prefix="w", bins=[0, 1.5, 9])
    stored = {event.summary.value[0].tag: (event.step, event.summary.value[0].histo) for event in summaries(tmp_path)}
    assert {tag: (step, sum(each.bucket), each.bucket_limit) for tag, (step, each) in stored.items()} == {
        f"w/{tag}": (4, size, [1.5, 9]) for tag, size in sizes.items()
    }


WRITES = {
    "scalar": lambda w, **options: w.scalar("x", 1.0, **options),
    "scalars": lambda w, **options: w.scalars({"x": 1.0}, **options),
    "histogram": lambda w, **options: w.histogram("x", [1], **options),
    "histograms": lambda w, **options: w.histograms({"x": [1]}, **options),
    "image": lambda w, **options: w.image("x", [[1]], **options),
    "images": lambda w, **options: w.images("x", [[[1]]], **options),
    "video": lambda w, **options: w.video("x", [[[1]]], **options),
    "audio": lambda w, **options: w.audio("x", [1], **options),
    "text": lambda w, **options: w.text("x", "a", **options),
    "pr_curve": lambda w, **options: w.pr_curve("x", [1], [1], **options),
}


@pytest.mark.parametrize("method", WRITES)
def test_a_period_a_wall_time_and_a_description(writer, tmp_path, method):
    writer.describe("x", "The *x*.")
    for step in range(5):
        WRITES[method](writer, step=step, every=3, wall_time=10 * step)
    writer.scalar("y", 1)
    *written, last = summaries(tmp_path)
    stored = [(each.step, each.wall_time, each.summary.value[0].metadata.summary_description) for each in written]
    assert (stored, last.step) == ([(0, 0, "The *x*."), (3, 30, "")], 4)


def test_a_layout(writer, tmp_path):
    writer.layout(
        {"A": {"lines": ["a.b", re.compile("c/.*")], "band": [Band("m", "lo", "hi"), "n"]}, "B": {"one": "d"}}
    )
    (event,) = events.read(tmp_path).Tensors(layouts.TAG)
    first, second = layout_pb2.Layout.FromString(event.tensor_proto.string_val[0]).category
    lines, band = first.chart
    tags = ["a.b", "a.bc", "axb", "c/d"]
    assert [[tag for tag in tags if re.match(each, tag)] for each in lines.multiline.tag] == [["a.b"], ["c/d"]]
    assert [(each.value, each.lower, each.upper) for each in band.margin.series] == [("m", "lo", "hi"), ("n", "n", "n")]
    assert (first.title, second.title, second.chart[0].title, second.chart[0].multiline.tag) == (
        "A",
        "B",
        "one",
        ["d$"],
    )


def test_hparams_with_metrics_write_no_experiment(writer, tmp_path):
    writer.hparams({"rate": 0.5}, {"final": {"accuracy": 0.75}}, step=9)
    assert (events.hparams(tmp_path), events.scalars(tmp_path)) == ({"rate": 0.5}, {"final/accuracy": [(9, 0.75)]})
    assert not any("experiment" in tag for tag, _, _ in events.stored(tmp_path))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_pr_curve_equals_scikit_learns(writer, tmp_path, is_weighted):
    rng = np.random.default_rng(0)
    scores = np.concatenate([rng.uniform(0, 0.85, 200), np.arange(18) / 20])  # Some lie on a threshold.
    labels, weights = rng.random(218) < scores, rng.random(218) if is_weighted else None
    writer.pr_curve("pr", labels, scores, weights=weights, n_thresholds=21)
    stored = make_ndarray(events.read(tmp_path).Tensors("pr")[0].tensor_proto)
    precision, recall, thresholds = metrics.precision_recall_curve(labels, scores, sample_weight=weights)
    at = np.searchsorted(thresholds, np.arange(21) / 20)
    np.testing.assert_allclose(stored[4:], [precision[at], recall[at]], rtol=1e-6)
    (tn, fp), (fn, tp) = metrics.confusion_matrix(labels, scores >= 0.35, sample_weight=weights)
    np.testing.assert_allclose(stored[:4, 7], [tp, fp, tn, fn], rtol=1e-6)


def holds_itself():
    values = {}
    values["a"] = values
    return values


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda w: w.scalars("tag", {"a": 1}), "dict by tag.*`prefix=`"),
        (lambda w: w.scalars(3, {"a": 1}), "step comes second"),
        (lambda w: w.scalar({"a": 1}, 3), "use `scalars`"),
        (lambda w: w.scalars({"a/b": 1, "a": {"b": 2}}), "Two values have the tag 'a/b'"),
        (lambda w: w.scalars(holds_itself()), "more than 32 deep"),
        (lambda w: w.scalars({"a": "text"}), "'a'.*real numbers"),
        (lambda w: w.scalars({"a": 1}, 0.5), "'a'.*whole number"),
        (lambda w: w.scalars({"a": 1}, prefix=None), "prefix must be text"),
        (lambda w: w.scalars({"a": 1}, 1, every=0), "every must be"),
        (lambda w: w.scalar("a", 1.0, 1, wall_time="noon"), "wall_time must be"),
        (lambda w: (w.close(), w.scalars({"a": 1}, 1, every=2)), "closed"),
        (lambda w: w.histograms({"a": {"b": "text"}}), "'a/b'"),
        (lambda w: w.histograms({"a": jnp.ones(2)}, bins=0), "bins must be"),
        (lambda w: w.describe("a", None), "description must be text"),
        (lambda w: w.layout({"a": ["b"]}), "layout must be like"),
        (lambda w: w.layout({"a": {"b": [re.compile("c"), Band("d", "e", "f")]}}), "chart 'b'"),
        (lambda w: w.hparams({"a": 1}, step=3), "that of its metrics"),
        (lambda w: w.pr_curve("x", [0, 1], np.ones((2, 3))), r"'x'.*one shape.*\(2,\), \(2, 3\)"),
        (lambda w: w.pr_curve("x", [0, 2], [0.5, 0.5]), "`labels == c`"),
        (lambda w: w.pr_curve("x", [0, 1], [-2.5, 0.5]), "sigmoid"),
        (lambda w: w.pr_curve("x", [0, 1], [np.nan, 0.5]), "probabilities"),
        (lambda w: w.pr_curve("x", [0, 1], [0, 1], weights=[1, -1]), "Weights"),
        (lambda w: w.pr_curve("x", [0], [0], n_thresholds=1), "2 or more"),
        (lambda w: w.pr_curve("x", [0], [0], n_thresholds=1e6), "100,000 at most"),
    ],
)
def test_bad_input(writer, tmp_path, write, message):
    with pytest.raises(UsageError, match=message):
        write(writer)
    assert events.stored(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("load_fast", [True, False])
def test_a_real_tensorboard_serves_it_all(tmp_path, load_fast, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise ImportError")  # The server starts seconds sooner without it.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    described = {"scalar": "scalars", "histogram": "histograms", "image": "images", "pr_curve": "pr_curves"}
    for method in described:
        with SummaryWriter(tmp_path / method) as writer:
            writer.describe("x", "The *x*.")
            for step in (1, 2):
                WRITES[method](writer, step=step, wall_time=100 * step)
            writer.hparams({f"of_{method}": 1}, {f"score_{method}": 0.5})
    with SummaryWriter(tmp_path / "other") as writer:
        writer.embedding("words", [[0.1, 2], [3, 4]], 5)
        writer.layout({"Category": {"Chart": ["x"]}})
    with events.tensorboard(tmp_path, load_fast) as ask:
        events.wait_for(lambda: len(ask("plugin/hparams/experiment", request="{}").get("hparamInfos", ())) == 4)
        for method, plugin in described.items():
            assert ask(f"plugin/{plugin}/tags")[method]["x"]["description"] == "<p>The <em>x</em>.</p>"
        assert ask("plugin/scalars/scalars", run="scalar", tag="x") == [[100, 1, 1], [200, 2, 1]]
        assert [
            each["recall"][-1] for each in ask("plugin/pr_curves/pr_curves", run="pr_curve", tag="x")["pr_curve"]
        ] == [1, 1]
        columns = {each["name"]["tag"] for each in ask("plugin/hparams/experiment", request="{}")["metricInfos"]}
        assert columns == {"x", *(f"score_{method}" for method in described)}
        (category,) = events.wait_for(lambda: ask("plugin/custom_scalars/layout").get("category"))
        assert category["chart"][0]["title"] == "Chart"
        (shown,) = ask("plugin/projector/info", run="other")["embeddings"]
        assert (shown["tensorName"], shown["tensorShape"]) == ("words (step 5)", [2, 2])
