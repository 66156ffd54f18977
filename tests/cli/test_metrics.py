"""A classifier's settings and metrics work from gin, and in `traxel evaluate`."""

import json
from pathlib import Path

import numpy as np
import pytest

CONFIG = """
train.model = @MLP
MLP.layer_widths = (3,)
train.inputs = @Inputs
Inputs.train_data = 'data.npz'
Inputs.eval_fraction = 0.25
train.class_weights = 'balanced'
train.ema_decay = 0.5
train.metrics = [@macro_f1, @top_k_accuracy, @confusion_matrix]
top_k_accuracy.k = 2
train.lr_schedule_fn = @cosine_decay()
cosine_decay.initial_value = 0.1
cosine_decay.decay_steps = 40
cosine_decay.warmup_steps = 5
train.steps = 40
train.random_seed = 0
"""


def test_evaluate_repeats_the_runs_scores_and_shows_the_matrix(traxel):
    labels = np.arange(80) % 4 % 3
    np.savez("data.npz", inputs=np.eye(3)[labels], targets=labels)
    Path("mine.gin").write_text(CONFIG)
    trained = traxel("train", "--config_file=mine.gin", "--output_dir=run")
    assert (trained.status, trained.err) == (0, "")
    result = json.loads(traxel("evaluate", "run", "--json").out)
    counts = np.array(result["metrics"].pop("confusion_matrix"))
    assert result == {"metrics": pytest.approx({"macro_f1": 1, "top_k_accuracy": 1}), "n_examples": 20, "step": 40}
    assert (counts.shape, counts.trace(), counts.sum()) == ((3, 3), 20, 20)
    assert "confusion_matrix, with a column for each prediction" in traxel("evaluate", "run").out
