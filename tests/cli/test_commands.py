import importlib.util
import json
import os
import pty
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import events
from tests.support.runs import REPOSITORY, assert_same_run, files_of, record_of, run_python, small_ppo
from traxel.cli import shipped

PPO = ["train-rl", "--config_file=ppo_cartpole", "--config=PPO.n_passes=1"]
DIGITS = ["train", "--config_file=mlp_digits"]
EXTRAS = {"lunarlander": "Box2D", "hopper": "mujoco", "halfcheetah": "mujoco", "atari": "ale_py", "minatar": "gymnax"}
EXTRAS["playground"] = "mujoco_playground"


@pytest.mark.smoke
@pytest.mark.parametrize("arguments", ["--help", "train-rl --help", "configs"])
def test_help_imports_no_jax(arguments):
    code = f"""
import contextlib, sys
from traxel.cli.main import main
with contextlib.suppress(SystemExit):
    main({arguments.split()})
print("jax" in sys.modules)
"""
    printed = run_python(code)
    assert ("train-rl" in printed, printed.endswith("False")) == (True, True)


@pytest.mark.smoke
def test_a_run_repeats_and_resumes_from_its_own_config(traxel):
    first = traxel(*PPO, "--output_dir=my runs/a", "--config=train_rl.steps=1e3")
    assert (first.status, first.err) == (0, "")
    assert "8 x CartPole-v1, compiled" in first.out
    assert re.search(r"^step 1,024/1,024 .* steps/s .* left  return \d", first.out, re.MULTILINE)
    assert "tensorboard --logdir 'my runs/a'" in first.out
    run = Path("my runs/a")
    assert sorted(path.name.partition(".out.")[0] for path in run.iterdir()) == [
        "checkpoints",
        "config.gin",
        "eval",
        "events",
        "model.pkl",
        "rl",
        "snapshots",
        "timing",
        "train",
    ]

    assert traxel("train-rl", f"--config_file={run}/config.gin", "--output_dir=b").err == ""
    assert_same_run(run, "b")

    before = files_of(run)
    for again in (
        traxel(*PPO, f"--output_dir={run}", "--config=train_rl.steps=1e3"),
        traxel("train-rl", f"--output_dir={run}"),
    ):
        assert (again.status, again.err, "already finished" in again.out) == (0, "", True)
    assert files_of(run) == before


def test_changes_are_printed_and_recorded(traxel):
    traxel(*PPO, "--output_dir=run", "--config=train_rl.steps=256", "--config=linear_decay.decay_steps=512")
    result = traxel("train-rl", "--output_dir=run", "--config=train_rl.steps=512", "--config=optax.adam.eps=0.1")
    line = "At step 256, optax.adam.eps changed from 1e-05 to 0.1."
    assert line in result.err
    assert f"# {line}" in Path("run/config.gin").read_text()
    assert line in events.texts("run/train", "settings_changes")[-1]
    assert "    optax.adam.eps = 0.1\n" in events.texts("run/train", "gin_config")[-1]


def test_a_refused_resume_leaves_the_folder_untouched(traxel):
    traxel(*DIGITS, "--output_dir=run", "--config=train.steps=1")
    before = files_of("run")
    result = traxel(*DIGITS, "--output_dir=run", "--config=MLP.layer_widths=(9, 10)")
    assert (result.status, "dense_0/kernel: float32[64, 256] in the checkpoint" in result.err) == (2, True)
    assert files_of("run") == before


def test_a_config_that_the_user_put_in_the_folder_is_not_lost(traxel):
    Path("run").mkdir()
    Path("run/config.gin").write_text("# Mine.\ninclude 'mlp_digits'\ntrain.steps = 1\n")
    assert traxel("train", "--output_dir=run").status == 0
    assert Path("run/config.gin.original").read_text().startswith("# Mine.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train-rl", "--config_file=ppo_cartpol"], "Did you mean 'ppo_cartpole'?"),
        (["train", "--config_file=ppo_cartpole"], "it is for `traxel train-rl`"),
        (["train-rl"], "Add --config_file"),
        (["train-rl", "--config=train_rl.env_name=CartPole-v1"], "needs a budget"),
        (["train", "--config=train.steps=1"], "train needs a model and Inputs"),
        ([*PPO, "--config=train_rl.env_name=CartPole-v9"], "Did you mean 'CartPole-v"),
        ([*PPO, "--config=PPO.batch_size=100"], "batch_size (100) does not divide"),
        ([*PPO, "--output_dir=/dev/null/run"], "Cannot write to output_dir /dev/null/run"),
    ],
)
def test_a_mistake_gets_one_short_message_and_status_2(traxel, arguments, message):
    result = traxel(arguments[0], "--output_dir=run", *arguments[1:])
    assert (result.status, result.err.count("\n"), Path("run").exists()) == (2, 1, False)
    assert message in result.err


def test_debug_adds_the_traceback(traxel):
    result = traxel("train", "--output_dir=run", "--debug")
    assert (result.status, "Traceback" in result.err) == (2, True)


def test_a_run_that_diverges_exits_with_status_1(traxel):
    result = traxel(*DIGITS, "--output_dir=run", "--config=train.lr_schedule_fn=1e30")
    assert (result.status, "the loss is not finite" in result.err) == (1, True)


def dataset_for(config):
    env = {"cartpole": "CartPole-v1", "hopper": "Hopper-v5", "atari": "ALE/Pong-v5"}[config.rpartition("_")[2]]
    with small_ppo(env, trajectory_dump_dir="played") as trainer:
        trainer.run(16)
    return "played"


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped.names())
def test_every_shipped_config_trains(traxel, name):
    if not importlib.util.find_spec(EXTRAS.get(name.rpartition("_")[2], "traxel")):
        pytest.skip("no extra")
    command = re.search(rf"^{name} +(\S+)", traxel("configs").out, re.MULTILINE)[1]
    bindings = [f"{command.replace('-', '_')}.steps=1"]
    if name.endswith("fashion_mnist"):
        for split in ("train", "t10k"):
            Path(f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I1568x", 0x803, 2, 28, 28))
            Path(f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I2B", 0x801, 2, 0, 9))
        bindings += ["fashion_mnist.data_dir='.'"]
    if name.endswith("text"):
        bindings += [f"text_files.paths='{REPOSITORY / 'LICENSE'}'"]
    if command == "train-rl":
        trainer = name.removeprefix("offline_").partition("_")[0].upper().replace("SIMPLE", "SimPLe")
        if name.endswith("from_world_model"):
            model = f"--config_file=world_model_{name.split('_')[1]}"
            traxel("train", model, "--output_dir=runs/wm", "--config=train.steps=1")
        if name.endswith("pendulum_from_world_model"):
            bindings += [f"{trainer}.n_imagined_steps=1"]
        bindings += [f"{trainer}.max_timestep_eval=20", f"{trainer}.n_eval_episodes=1"]
        if name.endswith("_atari"):
            bindings += [f"{trainer}.n_interactions_per_epoch={256 if trainer == 'PPO' else 8}"]
        if name.startswith("offline_"):
            bindings += [f"train_rl.dataset='{dataset_for(name)}'"]
    result = traxel(command, f"--config_file={name}", "--output_dir=run", *(f"--config={b}" for b in bindings))
    complaints = [line for line in result.err.splitlines() if "traxel:" in line]
    assert (result.status, complaints) == (0, [])
    assert record_of("run")["history"]["eval"]


@pytest.mark.parametrize("load_fast", [True, False], ids=["rust", "python"])
@pytest.mark.slow
def test_a_real_tensorboard_shows_curves_config_and_settings(traxel, load_fast):
    traxel(*PPO, "--output_dir=runs/ppo", "--config=train_rl.steps=512")
    tag = "eval/raw_reward_mean/temperature_0.0"
    with events.tensorboard("runs", load_fast) as ask:
        events.wait_for(lambda: len(ask("plugin/scalars/tags")) == 5 and ask("plugin/text/tags"))
        assert "PPO.gamma = 0.98" in ask("plugin/text/text", run="ppo/train", tag="gin_config")[0]["text"]
        assert [step for _, step, _ in ask("plugin/scalars/scalars", run="ppo/rl", tag="rl/avg_return")] == [256, 512]
        request = json.dumps({"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9})
        (session,) = ask("plugin/hparams/session_groups", request=request)["sessionGroups"]
    assert (session["hparams"]["gamma"], session["hparams"]["env_name"]) == (0.98, "CartPole-v1")
    assert session["name"] == "ppo"
    shown = {metric["name"]["tag"]: metric["value"] for metric in session["metricValues"]}
    assert "rl/avg_return" in shown
    assert (
        shown["Overview/episode_return/eval"]
        == shown[tag]
        == pytest.approx(record_of("runs/ppo")["history"]["eval"][tag]["values"][-1])
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_signal_saves(tmp_path, number):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "traxel", *DIGITS, f"--output_dir={tmp_path}", "--config=train.steps=1e9"]
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "150", "LANG": "C.UTF-8"}
    with subprocess.Popen(command, stdout=theirs, stderr=subprocess.PIPE, env=variables) as process:
        os.close(theirs)
        screen = b""
        while not re.search("━.*steps/s.*left.*eval accuracy", screen.decode(errors="ignore")):
            screen += os.read(ours, 9999)
        process.send_signal(number)
        errors = process.communicate()[1].decode()
    os.close(ours)
    assert (process.returncode, "Traceback" in errors) == (128 + number, False)
    assert f"Stopped at step {record_of(tmp_path)['step']} and saved" in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "folder"), [("JAX_COMPILATION_CACHE_DIR", "cache"), ("XDG_CACHE_HOME", "cache/traxel/jax")]
)
def test_compiled_programs_are_kept_for_the_next_start(tmp_path, variable, folder):
    variables = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    entries = []
    for seed in range(2):
        flags = [f"--output_dir=run{seed}", "--config=train.steps=2", f"--config=train.random_seed={seed}"]
        command = [sys.executable, "-m", "traxel", *DIGITS, *flags]
        subprocess.run(command, cwd=tmp_path, env=variables | {variable: str(tmp_path / "cache")}, check=True)
        entries.append(set((tmp_path / folder).iterdir()))
    assert entries[0] == entries[1] != set()
