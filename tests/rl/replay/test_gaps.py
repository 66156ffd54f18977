"""Runs whose saved rows are partly lost. test_ring.py has what is drawn from such a replay."""

import shutil

import minari
import pytest

from tests.support.envs import Counter
from tests.support.runs import assert_same_run, record_of, replay_of, small_awr, small_dqn, small_ppo
from tests.support.worlds import small_simple

pytestmark = pytest.mark.slow


def lose(folder, log, indices):
    """Returns how many rows are left."""
    segments = record_of(folder)["logs"][log]
    for index in indices:
        (folder / segments[index]["name"]).unlink()
    return sum(each["end"] - each["start"] for index, each in enumerate(segments) if index not in indices)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (small_dqn, {"priority_exponent": 0.6, "n_step_return": 2, "replay_location": "host"}),
        (small_awr, {}),
        (small_simple, {"n_world_model_updates": 2, "n_simulated_epochs": 1}),
    ],
)
def test_a_run_goes_on_with_what_is_left_and_resumes_exactly_from_then_on(tmp_path, make, settings):
    with make(output_dir=tmp_path / "run", save_every_n=1, **settings) as trainer:
        trainer.run(48)
        for name, lost in {"middle": [1], "ends": [0, 2], "all": [0, 1, 2]}.items():
            straight = shutil.copytree(tmp_path / "run", tmp_path / name)
            n_left = lose(straight, "replay", lost)
            broken = shutil.copytree(straight, tmp_path / f"{name}-broken")
            trainer.reset(straight)
            assert trainer.step == 48
            trainer.run(32)
            trainer.reset(broken)
            trainer.run(16)
            assert 16 <= len(replay_of(broken)["back"]) - n_left <= 20
            trainer.reset(broken)
            trainer.run(16)
            assert_same_run(straight, broken)


def test_a_dump_holds_every_step_that_is_left(tmp_path):
    run, dump = tmp_path / "run", tmp_path / "dump"
    with small_ppo(lambda: Counter(length=100), run, trajectory_dump_dir=dump, save_every_n=1) as trainer:
        for _ in range(4):
            trainer.train_epoch()
        trainer.save()
        lose(run, "played", [1, 3])
        trainer.reset(run)
        trainer.run(16)
    counts = [episode.observations[:, 0].tolist() for episode in minari.MinariDataset(dump / "data")]
    assert counts == [list(range(*bounds)) for bounds in [(9,), (17, 25), (33, 41)] for _ in range(2)]
