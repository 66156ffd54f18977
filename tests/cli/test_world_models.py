"""What the commands say of a world model."""

import json
import re
from pathlib import Path

import pytest

from tests.support import events
from tests.support.runs import REPOSITORY
from tests.support.worlds import small_simple

CONFIG = """
train.inputs = @series_inputs
series_inputs.series = [[0, 1, 2, 3, 4], [10, 11, 12, 13, 14]]
series_inputs.window = 2
series_inputs.batch_size = 4
train.model = @MLPWorldModel
MLPWorldModel.layer_widths = (4,)
train.steps = 2
"""


def table_in(text):
    return [line.split() for line in text.partition("no change  ratio\n")[2].splitlines()]


def test_train_and_evaluate_print_the_same_errors(traxel):
    Path("line.gin").write_text(CONFIG)
    rows = table_in(traxel("train", "--config_file=line.gin", "--output_dir=run").out)
    assert [(context, horizon, no_change) for context, horizon, _, no_change, _ in rows] == [
        ("1", "1", "1"),
        ("1", "3", "9"),
        ("1", "4", "16"),
    ]
    assert table_in(traxel("evaluate", "run").out) == rows
    last = json.loads(traxel("evaluate", "run", "--json").out)["prediction_errors"][-1]
    error = pytest.approx(float(rows[-1][2]), rel=1e-3)
    assert last == {
        "context": 1,
        "horizon": 4,
        "part": "",
        "error": error,
        "no_change_error": 16,
        "disagreement": None,
        "ratio": last["error"] / 16,
    }
    other = traxel("evaluate", "run", "--config=series_inputs.series=[[0, 2, 4], [1, 3, 5]]").out
    assert [(row[1], row[3]) for row in table_in(other)] == [("1", "4"), ("2", "16")]


@pytest.mark.slow
def test_a_group_is_compared_by_its_errors(traxel):
    Path("line.gin").write_text(CONFIG)
    trained = traxel("train", "--config_file=line.gin", "--output_dir=group", "--n_seeds=2").out
    for text in trained, traxel("evaluate", "group").out:
        assert re.search(r"no change error at context 1, horizon 3 +2 +9 ", text)
    result = json.loads(traxel("evaluate", "group", "--json").out)
    ratios = [member["prediction_errors"][0]["ratio"] for member in result["members"].values()]
    assert result["points"][""]["ratio at context 1, horizon 1"]["iqm"] == pytest.approx(sum(ratios) / 2)


@pytest.mark.slow
def test_simples_run_is_scored_by_its_policy(traxel):
    with small_simple(output_dir="run", n_world_model_updates=1) as simple:
        simple.run(16)
    assert len(json.loads(traxel("evaluate", "run", "--json", "--n_episodes=2").out)["returns"]) == 2


@pytest.mark.slow
def test_the_gru_example_learns_from_its_config(traxel):
    short = ["train.steps=300", "cosine_decay.decay_steps=300", "GRUWorldModel.width=32", "train.random_seed=0"]
    config = REPOSITORY / "examples" / "gru_world_model.gin"
    traxel("train", f"--config_file={config}", "--output_dir=gru", *(f"--config={binding}" for binding in short))
    errors = {tag: points[-1][1] for tag, points in events.scalars(Path("gru/srl_eval")).items()}
    assert errors["pred_error/context_3/horizon_10"] < errors["no_change_error/context_3/horizon_10"] / 10
