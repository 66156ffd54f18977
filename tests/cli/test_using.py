"""`traxel evaluate`, `inspect`, `plot` and `export`."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from PIL import Image

from tests.support.runs import files_of, record_of, small_loop, small_ppo
from traxel import load_policy

OWN_CODE = """
import gin, gymnasium, jax.numpy as jnp
from flax import linen

@gin.configurable
class Body(linen.Module):
    width: int = 2

    @linen.compact
    def __call__(self, x):
        return jnp.sin(linen.Dense(self.width)(x))

@gin.configurable
def make_env(limit=500):
    print("noise from the environment")
    return gymnasium.make("Pendulum-v1", max_episode_steps=limit)
"""
OWN_CONFIG = """
import mine
train_rl.env_name = @make_env
train_rl.n_epochs = 1
make_env.limit = 7
PPO.model = @Body
PPO.n_envs = 1
PPO.n_interactions_per_epoch = 8
PPO.n_eval_episodes = 0
Body.width = 5
"""
SHORT_POLE = """
from gymnasium.envs.classic_control import CartPoleEnv

class ShortPole(CartPoleEnv):
    def __init__(self, prize):
        super().__init__()
        self.prize = prize

    def step(self, action):
        return super().step(action)[0], self.prize, True, False, {}
"""


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "ppo"
    with small_ppo("CartPole-v1", folder, n_eval_episodes=1) as trainer:
        trainer.run(16)
        trainer.run(16)
    return folder


def in_new_process(*arguments):
    return subprocess.run([sys.executable, "-m", "traxel", *arguments], capture_output=True, text=True)


def test_evaluate_a_policy(traxel, ppo):
    before = files_of(ppo)
    flags = ["--n_episodes=3", "--seed=1", "--temperature=1", "--max_timestep=2e1", "--step=16"]
    result = json.loads(traxel("evaluate", ppo, *flags, "--json").out)
    score = load_policy(ppo, step=16).evaluate(n_episodes=3, seed=1, temperature=1, max_timestep=20)
    assert result == score._asdict() | {"step": 16, "seed": 1, "temperature": 1}
    table = traxel("evaluate", ppo, *flags, "--video=a.gif").out
    assert "at step 16: 3 episodes of CartPole-v1" in table
    assert f"mean return         {score.mean:.6g}\n" in table
    with Image.open("a.gif") as gif:
        assert (gif.size, gif.n_frames > 3) == ((600, 400), True)
    flags = ["--env_name=CartPole-v0", "--env_kwargs={'sutton_barto_reward': True}", "--json"]
    assert json.loads(traxel("evaluate", ppo, *flags).out)["mean"] == -1
    assert files_of(ppo) == before


def test_evaluate_a_classifier_exactly_as_training_did(traxel, tmp_path):
    traxel("train", "--config_file=mlp_digits", "--output_dir=run", "--config=train.steps=20")
    history = record_of(tmp_path / "run")["history"]["eval"]
    metrics = {name: history[f"metrics/{name}"]["values"][-1] for name in ("loss", "accuracy")}
    for path in ("run", "run/snapshots/20", "run/checkpoints/20/model.pkl"):
        assert json.loads(traxel("evaluate", path, "--json").out) == {"metrics": metrics, "n_examples": 360, "step": 20}
    table = traxel("evaluate", "run", "--config=train.metrics=[@accuracy]").out
    assert table.splitlines()[1:] == [f"  accuracy  {metrics['accuracy']:.6g}"]
    assert "train.steps has no effect" in traxel("evaluate", "run", "--config=train.steps=5").err
    assert "--seed would be ignored" in traxel("evaluate", "run", "--seed=0").err


def test_a_supervised_run_from_python_has_no_data_to_evaluate_on(traxel, tmp_path):
    with small_loop(tmp_path / "run") as loop:
        loop.run(1)
    assert "Add --config_file" in traxel("evaluate", "run").err


@pytest.mark.slow
def test_a_run_with_the_users_own_environment_and_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(OWN_CODE)
    (tmp_path / "mine.gin").write_text(OWN_CONFIG)
    assert in_new_process("train-rl", "--config_file=mine.gin", "--output_dir=run").returncode == 0
    assert json.loads(in_new_process("evaluate", "run", "--json", "--n_episodes=2").stdout)["lengths"] == [7, 7]
    assert in_new_process("export", "run", "--to=a.onnx").stdout == "Wrote step 8 of run to a.onnx.\n"
    # Without its binding from the run's config, the network would have another width.
    assert in_new_process("export", "run", "--to=a.stablehlo", "--model=mine:Body").returncode == 0

    (tmp_path / "mine.py").unlink()
    without_source = in_new_process("evaluate", "run", "--json", "--n_episodes=1", "--env_name=Pendulum-v1")
    assert json.loads(without_source.stdout)["lengths"] == [200]
    (tmp_path / "theirs.py").write_text(OWN_CODE.replace("@gin.configurable", ""))
    unbound = in_new_process("export", "run", "--to=b.stablehlo", "--model=theirs:Body")
    assert (unbound.returncode, "cannot import mine" in unbound.stderr) == (2, True)
    refused = in_new_process("export", "run", "--format=onnx")
    assert (refused.returncode, "--model=" in refused.stderr, "Traceback" in refused.stderr) == (2, True, False)


def test_inspect(traxel, ppo):
    shown = " ".join(traxel("inspect", ppo).out.split())
    for part in ["a policy for CartPole-v1", "step 32 (epoch 2)", "gamma 0.99", "torso/dense_0/kernel float32[4, 8]"]:
        assert part in shown
    assert "snapshots/16/model.pkl step 16 whole" in shown
    assert "train/n_optimizer_steps 4 (32) 4 (16) 4 (16)" in shown
    assert json.loads(traxel("inspect", ppo, "--json", "--step=16").out)["step"] == 16


def test_names_from_a_run_cannot_drive_the_terminal(traxel, tmp_path):
    with small_ppo("FrozenLake-v1", tmp_path / "run", env_kwargs={"success_rate": 0.5}) as trainer:
        trainer.settings["note\x1b[2J"] = float("inf")
        trainer.save()
    assert "note\\x1b[2J" in traxel("inspect", "run").out
    assert json.loads(traxel("inspect", "run", "--json").out)["settings"]["note\x1b[2J"] is None


def test_plot_and_export(traxel, ppo, tmp_path):
    assert traxel("plot", ppo, "--to=a.csv", "--tag=train/n_optimizer_steps").status == 0
    assert (tmp_path / "a.csv").read_text().splitlines()[-1] == f"{ppo},train,train/n_optimizer_steps,32,4.0"
    assert traxel("export", ppo / "snapshots" / "16", "--format=safetensors").status == 0
    assert b"torso/dense_0/kernel" in (tmp_path / "ppo_16.safetensors").read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        ["export", "--to=a.stablehlo"],
        ["plot", "--to=a.csv"],
        ["evaluate", "--n_episodes=1", "--max_timestep=2", "--video=a.gif"],
        pytest.param(["record", "--n_episodes=1", "--to=a"], marks=pytest.mark.slow),
    ],
    ids=lambda command: command[0],
)
def test_an_earlier_result_is_replaced_only_on_request(traxel, ppo, tmp_path, command):
    assert traxel(*command, ppo).status == 0
    written = next(path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".json")
    written.write_bytes(b"earlier")
    before = files_of(tmp_path)
    refused = traxel(*command, ppo)
    assert (refused.status, "--overwrite" in refused.err, files_of(tmp_path)) == (2, True, before)
    assert traxel(*command, ppo, "--overwrite").status == 0
    assert written.read_bytes() != b"earlier"


def test_evaluate_in_a_class_of_the_users(traxel, ppo, tmp_path):
    (tmp_path / "short_poles.py").write_text(SHORT_POLE)
    flags = ["--env_name=short_poles:ShortPole", "--env_kwargs={'prize': 3}", "--n_episodes=2", "--json"]
    result = json.loads(traxel("evaluate", ppo, *flags).out)
    assert (result["returns"], result["lengths"]) == ([3, 3], [1, 1])


def test_an_environment_may_ask_gin_for_a_macro_of_the_run(traxel, ppo, tmp_path):
    (tmp_path / "paying_poles.py").write_text(
        f"{SHORT_POLE}\nimport gin\nmake = lambda: ShortPole(gin.query_parameter('%pay'))"
    )
    (shutil.copytree(ppo, tmp_path / "run") / "config.gin").write_text("pay = 5")
    result = traxel("evaluate", "run", "--env_name=paying_poles:make", "--n_episodes=1", "--json")
    assert json.loads(result.out)["returns"] == [5]


def test_no_command_shows_or_exports_an_environments_secret(traxel, tmp_path):
    def make(**arguments):
        return gymnasium.make("CartPole-v1")

    env, env_kwargs = functools.partial(make, site="ours-7"), {"api_key": "hunter2", "plant": "ours-8"}
    with small_ppo(env, tmp_path / "run", env_kwargs=env_kwargs) as trainer:
        trainer.save()
    assert traxel("export", "run", "--to=a.safetensors").status == 0
    assert re.findall(b"hunter2|ours-|gamma", (tmp_path / "a.safetensors").read_bytes()) == [b"gamma"]
    for arguments in (["inspect", "run"], ["inspect", "run", "--json"], ["inspect", "no://me:hunter2@x/y", "--debug"]):
        result = traxel(*arguments)
        assert ("hunter2" in result.out + result.err, "<hidden>" in result.out + result.err) == (False, True)


@pytest.mark.parametrize("arguments", ["configs", "--help"])
def test_a_reader_that_has_left_is_no_error(arguments, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        result = subprocess.run([sys.executable, "-m", "traxel", arguments], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_result_that_does_not_fit_on_the_disk_is_an_error():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([sys.executable, "-m", "traxel", "configs"], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr.startswith(b"traxel: error: Could not print")) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(([command, "."], "holds no model.pkl") for command in ("evaluate", "inspect")),
        (["plot", ".", "--to=a.png"], "holds no model.pkl"),
        (["export", "absent", "--format=onnx"], "does not exist"),
        (["export", "RUN"], "Name a format"),
        (["export", "RUN", "--format=stablehlo", "--model=os:nothing"], "this run's is a stock one"),
        (["evaluate", "RUN", "--step=7"], "Choose among these: 16, 32"),
        (["evaluate", "RUN", "--n_episodes=many"], "n_episodes must be a whole number"),
        (["evaluate", "RUN", "--env_name=Pendulum-v1"], "must have the spaces of the policy"),
        (["evaluate", "RUN", "--config=PPO.gamma=0.5"], "--config would be ignored"),
        (["evaluate", "RUN", "--video=a.mp4"], "pip install '.[video]'"),
        (["evaluate", "RUN", "--import=absent"], "Cannot import absent"),
        (["plot", "RUN", "--to=a.png"], "pip install '.[plot]'"),
    ],
)
def test_mistakes(traxel, ppo, tmp_path, monkeypatch, arguments, message):
    for module in ("av", "matplotlib"):
        monkeypatch.setitem(sys.modules, module, None)
    result = traxel(*(ppo if argument == "RUN" else argument for argument in arguments))
    assert (result.status, result.out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in result.err
