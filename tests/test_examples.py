"""The examples get resume, seeds and TensorBoard from the library as it is."""

import ast
import json
import shutil
import subprocess
import sys

import pytest

from examples.ddpg import DDPG
from tests.support import events
from tests.support.runs import REPOSITORY, assert_same_run, record_of
from traxel import load_policy
from traxel.models import MLP

EXAMPLES = REPOSITORY / "examples"


@pytest.fixture
def traxel(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples")

    def run(*arguments):
        result = subprocess.run(
            [sys.executable, "-m", "traxel", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        warnings = [line for line in result.stderr.splitlines() if "traxel: warning" in line]
        warnings = [line for line in warnings if "changed" not in line and "Importing examples." not in line]
        assert (result.returncode, warnings) == (0, []), result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_each_is_short_and_imports_only_public_names(name):
    text = (EXAMPLES / name).read_text()
    modules = {node.module for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)}
    assert len(text.splitlines()) < {"ppo_kl_penalty.py": 30, "gru_world_model.py": 80, "gpt2.py": 130}.get(name, 100)
    assert {module for module in modules if module.startswith("traxel")} <= {"traxel", "traxel.trainer"}


@pytest.mark.slow
def test_a2c_learns_on_two_seeds_at_once_and_resumes_exactly(traxel, tmp_path):
    group = ["train-rl", "--config_file=examples/a2c_catch.gin", "--n_seeds=2", "--config=train_rl.random_seed=0"]
    assert "2 runs in one program" in traxel(*group, "--output_dir=whole")
    traxel(*group, "--output_dir=parts", "--config=train_rl.steps=10000")
    traxel(*group, "--output_dir=parts")
    assert_same_run(tmp_path / "whole/seed_1", tmp_path / "parts/seed_1")
    assert "train/policy_loss" in events.scalars(tmp_path / "parts/seed_1/train")
    # A random paddle earns -0.6.
    assert json.loads(traxel("evaluate", "parts/seed_1", "--json", "--n_episodes=50"))["mean"] > 0.8


@pytest.mark.slow
def test_ddpg_resumes_exactly_with_priorities_and_loads_without_its_source(tmp_path):
    sizes = {"model": MLP((8,), out_activation=True), "batch_size": 8, "min_replay_size": 20, "replay_capacity": 50}
    settings = {"n_interactions_per_epoch": 16, "n_step_return": 2, "priority_exponent": 0.6, "n_eval_episodes": 0}
    with DDPG("Pendulum-v1", output_dir=tmp_path / "whole", random_seed=0, **sizes, **settings) as ddpg:
        ddpg.run(96)
        ddpg.reset(tmp_path / "parts")
        ddpg.run(48)
        ddpg.reset()
        ddpg.run(48)
        observation = ddpg.replay.sample(1)["observations"][0]
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert [step for step, _ in ddpg.history.get("train", "train/critic_loss")] == [32, 48, 64, 80, 96]
    assert load_policy(tmp_path / "parts")(observation) == ddpg.policy(observation)


@pytest.mark.slow
def test_each_works_without_the_other(traxel, tmp_path):
    traxel("train-rl", "--config_file=examples/ppo_catch.gin", "--output_dir=catch", "--config=train_rl.random_seed=0")
    assert load_policy(tmp_path / "catch").observation_space.shape == (10, 7)
    host = ["train_rl.env_name=Pendulum-v1", "train_rl.env_backend=gymnasium", "train_rl.steps=1"]
    host += ["A2C.len_history_for_policy=2", "A2C.normalize_observations=True"]
    traxel("train-rl", "--config_file=examples/a2c_catch.gin", "--output_dir=a2c", *(f"--config={b}" for b in host))
    assert load_policy(tmp_path / "a2c").training_step == 2000


@pytest.mark.slow
def test_the_gan_learns_from_its_config(traxel, tmp_path):
    short = ["train.steps=1500", "linear_decay.decay_steps=1500", "train.random_seed=0", "GAN.width=32"]
    traxel("train", "--config_file=examples/gan.gin", "--output_dir=gan", *(f"--config={b}" for b in short))
    # A generator that gave only the ring's centre would be 2 / pi away.
    assert record_of(tmp_path / "gan")["best_checkpoints"]["lowest"]["value"] < 0.15
    assert {"generator_loss", "discriminator_loss"} <= set(events.scalars(tmp_path / "gan/train"))
    assert events.read(tmp_path / "gan/eval").Images("samples")[-1].step == 1500
