import pytest

import traxel
from tests.support import events
from tests.support.runs import assert_same_run
from tests.support.worlds import Corridor, Cutter, small_simple, tiny_world_model


@pytest.mark.slow
def test_a_run_resumes_exactly_from_every_part_of_every_phase(tmp_path):
    cutter, steps = Cutter(), []
    with small_simple(output_dir=tmp_path / "broken", monitor=cutter, normalize_rewards=True) as trainer:
        while trainer.step < 48:
            with cutter.cutting():
                trainer.run_until(48)
            trainer.reset(tmp_path / "broken")
            steps.append(trainer.step)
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
