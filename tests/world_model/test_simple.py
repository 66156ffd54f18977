import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import traxel
from tests.support import events
from tests.support.runs import assert_same_run
from tests.support.worlds import Corridor, Cutter, small_simple, tiny_world_model
from traxel import models
from traxel.trainer import TrainingStepCallback


class Beginnings(TrainingStepCallback):
    steps = ()

    def on_step_begin(self, step):
        self.steps += (step,)


@pytest.mark.slow
def test_a_run_resumes_exactly_from_every_part_of_every_phase(tmp_path):
    cutter, beginnings, steps = Cutter(), Beginnings(), []
    options = {"monitor": cutter, "callbacks": beginnings, "normalize_rewards": True}
    with small_simple(output_dir=tmp_path / "broken", **options) as trainer:
        while trainer.step < 48:
            with cutter.cutting():
                trainer.run_until(48)
            trainer.reset(tmp_path / "broken")
            steps.append(trainer.step)
        assert beginnings.steps == (0, 16, 32)
        trainer.reset(tmp_path / "whole")
        trainer.run_until(48)
    assert steps == [16] * 5 + [32] * 5 + [48]  # Two parts for the model, two for the policy, and one of play.
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    curves = events.curves(tmp_path / "broken")
    assert curves == events.curves(tmp_path / "whole")
    assert curves["simple", "simple/n_simulated_steps"] == [(16, 0), (32, 16), (48, 32)]
    assert curves["simple", "simple/n_world_model_updates"] == [(16, 0), (32, 150), (48, 300)]
    assert [step for step, _ in curves["world_model", "world_model/loss"]] == [100, 150, 250, 300]
    assert [step for step, _ in curves["simulated", "simulated/reward"]] == [8, 16, 24, 32]


@pytest.mark.slow
def test_a_policy_learns_the_corridor_inside_a_serialized_model(tmp_path):
    options = {
        "n_interactions_per_epoch": 300,
        "replay_capacity": 1000,
        "world_model_batch_size": 32,
        "n_world_model_updates": 300,
    }
    options |= {"n_simulated_epochs": 10, "n_simulated_envs": 16, "simulated_horizon": 8, "gamma": 0.8}
    with small_simple(
        Corridor,
        tmp_path,
        world_model=tiny_world_model(),
        window=2,
        world_model_learning_rate=0.01,
        learning_rate=0.03,
        **options,
    ) as trainer:
        trainer.run(600)
    assert traxel.load_policy(tmp_path)([1, 2, 3, 4]).tolist() == [1] * 4
    assert traxel.load_world_model(tmp_path).predict([[2]], [[1, 1, 0]]).observations.tolist() == [[3, 4, 3]]


@pytest.mark.slow
def test_the_default_model_of_images_is_convolutional_unless_the_run_began_with_an_mlp(tmp_path):
    with small_simple("traxel/Catch-v0", tmp_path, world_model=models.MLPWorldModel()) as trainer:
        trainer.save()
    for folder, name in [(tmp_path, "MLPWorldModel"), (None, "PixelWorldModel")]:
        with small_simple("traxel/Catch-v0", folder, world_model=None) as trainer:
            assert name in str(trainer.settings["world_model"])


@pytest.mark.slow
def test_a_first_release_run_goes_on_from_between_two_simulated_epochs(tmp_path):
    """`expected.json` holds what that release gave, as stored and after the epoch."""
    folder = shutil.copytree(Path(__file__).parent / "stored" / "simple_in_mid_epoch", tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    inputs, own = expected["inputs"], {"normalize_rewards": True, "learning_rate": 0.05, "n_world_model_updates": 3}
    np.testing.assert_allclose(traxel.load_policy(folder).value(inputs), expected["outputs"], atol=1e-5)
    prediction = traxel.load_world_model(folder).predict([inputs[:1]], [[1]])
    np.testing.assert_allclose(prediction.observations, expected["prediction"], atol=1e-6)
    with small_simple("CartPole-v1", folder, **own) as trainer:
        assert trainer.phase_steps == {"world_model": 6, "simulated": 24}
        trainer.run(16)
    np.testing.assert_allclose(traxel.load_policy(folder).value(inputs), expected["outputs_at_step_48"], atol=1e-3)
    for curve, value in expected["points_at_step_48"].items():
        assert trainer.history.latest(*curve.split(":")) == (48, pytest.approx(value, abs=1e-3))
