"""Small trainers, and ways to look at what they leave behind."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from traxel import models, rl, supervised
from traxel.trainer.checkpoints.reading import read_checkpoint, read_log

REPOSITORY = Path(__file__).parents[2]


def blobs(n=100):
    """Three classes that a small network can tell apart."""
    rng = np.random.default_rng(0)
    labels = np.arange(n) % 3
    return (3 * np.eye(3, 4)[labels] + rng.normal(size=(n, 4))).astype(np.float32), labels


def small_loop(output_dir=None, *, model=None, task=None, **settings):
    train_task = supervised.TrainTask(**{"labeled_data": blobs(), "batch_size": 8, **(task or {})})
    eval_task = supervised.EvalTask(blobs(30), {"loss": supervised.cross_entropy, "accuracy": supervised.accuracy})
    defaults = {"random_seed": 0, "eval_frequency": 5}
    return supervised.Loop(
        model or models.MLP((8, 3), dropout=0.1), train_task, eval_task, output_dir, **defaults | settings
    )


def small_ppo(env="CartPole-v1", output_dir=None, **settings):
    defaults = {
        "random_seed": 0,
        "model": models.MLP((8,), "tanh", out_activation=True),
        "n_envs": 2,
        "n_interactions_per_epoch": 16,
        "batch_size": 8,
        "n_passes": 2,
        "n_eval_episodes": 0,
    }
    return rl.PPO(env, output_dir=output_dir, **defaults | settings)


def small_off_policy(kind, env, output_dir=None, **settings):
    defaults = {
        "random_seed": 0,
        "model": models.MLP((8,), out_activation=True),
        "n_envs": 2,
        "n_interactions_per_epoch": 16,
        "batch_size": 8,
        "min_replay_size": 20,
        "replay_capacity": 100,
        "n_eval_episodes": 0,
    }
    return kind(env, output_dir=output_dir, **defaults | settings)


def small_dqn(env="CartPole-v1", output_dir=None, **settings):
    return small_off_policy(rl.DQN, env, output_dir, **settings)


def small_sac(env="Pendulum-v1", output_dir=None, **settings):
    return small_off_policy(rl.SAC, env, output_dir, **settings)


def small_td3(env="Pendulum-v1", output_dir=None, **settings):
    return small_off_policy(rl.TD3, env, output_dir, **settings)


def small_iql(env="Pendulum-v1", output_dir=None, **settings):
    return small_off_policy(rl.IQL, env, output_dir, **settings)


def small_awr(env="CartPole-v1", output_dir=None, **settings):
    defaults = {
        "random_seed": 0,
        "model": models.MLP((8,), out_activation=True),
        "n_envs": 2,
        "n_interactions_per_epoch": 16,
        "batch_size": 8,
        "n_actor_updates": 3,
        "n_critic_updates": 2,
        "replay_capacity": 100,
        "n_eval_episodes": 0,
    }
    return rl.AWR(env, output_dir=output_dir, **defaults | settings)


def replay_of(folder):
    """The rows that the run would resume with, by name."""
    record = read_checkpoint(folder, with_side_files=True)
    first_row = record.source.get("replay/first_row", 0)
    pieces = [
        {k: x[max(first_row - start, 0) :] for k, x in rows.items()} for start, rows in read_log(record, "replay")
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces) if pieces else {}


def record_of(folder):
    return pickle.loads((Path(folder) / "model.pkl").read_bytes())


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_identical(first, second):
    def as_bytes(tree):
        return jax.tree.map(lambda leaf: (np.shape(leaf), np.asarray(leaf).tobytes()), tree)

    assert as_bytes(first) == as_bytes(second)


def assert_same_run(first, second, *, with_history=True):
    sections = ["step", "epoch", "weights", "model_state", "slots", "extras", "source", "components", "phase_steps"]
    records = [read_checkpoint(folder, with_side_files=True) for folder in (first, second)]
    assert not any(record.reading.is_fallback for record in records)
    for section in [*sections, "history", "best_checkpoints"] if with_history else sections:
        assert_identical(*(getattr(record, section) for record in records))
    assert_identical(replay_of(first), replay_of(second))


def python_environment(**variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])} | variables


def run_python(code, *arguments, cwd=None, **variables):
    """Returns what a new interpreter printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, env=python_environment(**variables), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def is_alive(pid):
    try:
        os.kill(pid, 0)
        # An orphan that has exited stays a zombie until something collects it.
        return sys.platform != "linux" or "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
