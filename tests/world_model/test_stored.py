"""Runs that the first release stored, of a Box of bytes with two axes. `expected.json` holds how it went on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import traxel
from tests.support.networks import tiny_lm
from tests.support.worlds import Lamps, small_simple
from traxel import models, supervised, world_model

STORED = Path(__file__).parent / "stored" / "bytes"


def loop(model, folder):
    inputs = world_model.episode_inputs(env_name=Lamps, n_steps=40, window=2, batch_size=4)
    task = supervised.TrainTask(inputs.train_data, world_model.world_model_loss, learning_rate=0.05, batch_size=4)
    return supervised.Loop(model, task, None, folder, random_seed=0)


def mlp(folder):
    return loop(models.MLPWorldModel((4,), head_width=4, observation_range=[(0, 300), None]), folder)


def serialized(folder):
    return loop(models.SerializedModel(tiny_lm(4, max_len=16), precision=1), folder)


def simple(folder):
    return small_simple(Lamps, folder, n_world_model_updates=3, world_model_learning_rate=0.05, n_simulated_epochs=1)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "n_steps"), [(mlp, 2), (serialized, 2), (simple, 16)])
def test_it_goes_on_as_that_release_did(make, n_steps, tmp_path):
    folder = shutil.copytree(STORED / make.__name__, tmp_path / "run")
    with make(folder) as trainer:
        trainer.run(n_steps)
    assert not trainer.changes
    prediction = traxel.load_world_model(folder).predict([[[[100, 2]]]], [[1]])
    expected = json.loads((STORED / "expected.json").read_text())[make.__name__]
    np.testing.assert_allclose([*prediction.observations.ravel(), prediction.rewards.item()], expected, atol=1e-2)
