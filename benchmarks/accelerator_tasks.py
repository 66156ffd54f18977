"""A small task for each trainer, and the stages that accelerator.py runs on it, each in a process of its own.

As a program: STAGE FOLDER SEED TASK... It leaves what each task gave in FOLDER/STAGE/TASK.pkl.
"""

import functools
import gzip
import logging
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium
import jax
import numpy as np

from traxel import models, rl, supervised, world_model
from traxel.trainer import linear_decay

CARTPOLE = "CartPole-v1"
# A policy is scored on sampled actions where it has them: an untrained one often balances the pole when it is greedy.
GREEDY, SAMPLED = (f"eval/raw_reward_mean/temperature_{temperature}" for temperature in (0.0, 1.0))
ACCURACY = "metrics/accuracy"


class Task(NamedTuple):
    """It has learned if some evaluation within `n_epochs` reaches the `bar`. The weights move in `n_first_epochs`."""

    make: Callable
    n_epochs: int
    tag: str
    bar: float
    n_first_epochs: int = 1


def loop(model, inputs, targets, rate, folder, **settings):
    task = supervised.TrainTask((inputs[256:], targets[256:]), learning_rate=rate, batch_size=32)
    held_out = supervised.EvalTask((inputs[:256], targets[:256]), {"accuracy": supervised.accuracy})
    return supervised.Loop(model, task, held_out, folder, eval_frequency=20, **settings)


def classifier(folder, **settings):
    """Ten pictures under noise. Guessing scores 0.1."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=4096)
    images = rng.normal(size=(10, 16, 16, 1))[labels] + rng.normal(size=(4096, 16, 16, 1))
    return loop(models.CNN((16, 32), dropout=0.1), np.float32(images), labels, 1e-3, folder, **settings)


def language_model(folder, **settings):
    """Counts from any start by any stride, so two tokens tell the other 30. Guessing scores 0.06."""
    start, stride = np.random.default_rng(0).integers(16, size=(2, 4096, 1))
    tokens = (start + stride * np.arange(32)) % 16
    model = models.TransformerLM(16, d_model=64, d_ff=128, n_layers=2, n_heads=4, max_len=32, dropout=0)
    return loop(model, tokens, tokens, 3e-3, folder, **settings)


def on_cartpole(trainer_class, folder, temperature=1.0, **settings):
    """A random policy scores 22, and the most is 200."""
    evaluation = {"eval_every_n": 2, "eval_temperatures": (temperature,), "max_timestep_eval": 200}
    return trainer_class(CARTPOLE, output_dir=folder, **evaluation, **settings)


def ppo(**own):
    sizes = {"n_envs": 8, "n_interactions_per_epoch": 1024, "batch_size": 256, "n_passes": 10}
    return functools.partial(on_cartpole, rl.PPO, learning_rate=1e-3, gamma=0.98, lambda_=0.8, **sizes, **own)


def dqn(**own):
    return functools.partial(
        on_cartpole,
        rl.DQN,
        temperature=0.0,
        model=models.MLP((64, 64), out_activation=True, kernel_init="fan_in_uniform"),  # An untrained tanh may balance.
        n_envs=8,
        n_interactions_per_epoch=512,
        n_interactions_per_round=8,
        n_updates_per_round=2,
        min_replay_size=400,
        replay_capacity=20_000,
        learning_rate=1e-3,
        exploration_rate=linear_decay(1.0, 4000, 0.05),
        n_step_return=5,
        target_sync_updates=100,
        double=True,
        normalize_observations=True,
        **own,
    )


def on_pendulum(trainer_class, folder, **settings):
    """A random policy scores about -1,200, and a good one -150."""
    sizes = {"model": models.MLP((64, 64), out_activation=True), "batch_size": 128, "replay_capacity": 20_000}
    own = {"learning_rate": 1e-3, "gamma": 0.98, "n_interactions_per_epoch": 250, "min_replay_size": 200}
    return trainer_class("Pendulum-v1", output_dir=folder, eval_every_n=2, **sizes | own | settings)


def cloning(folder, **settings):
    dataset = folder.parents[1] / "play"
    sizes = {"n_interactions_per_epoch": 50, "batch_size": 128}
    return on_cartpole(rl.BehaviorCloning, folder, dataset=dataset, normalize_observations=True, **sizes, **settings)


def write_play(folder, n_steps=4000):
    """Writes the play of a rule that balances the pole as a shard of Dopamine's, which needs no extra to read."""
    env, rows = gymnasium.make(CARTPOLE, max_episode_steps=100), []
    observation, _ = env.reset(seed=0)
    for _ in range(n_steps):
        action = int(observation @ [0.1, 0.5, 10, 2] > 0)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, np.float32(reward), np.uint8(terminated or truncated)))
        observation = env.reset()[0] if terminated or truncated else following
    columns = zip(("observation", "action", "reward", "terminal"), zip(*rows, strict=True), strict=True)
    arrays = {f"$store$_{name}": column for name, column in columns}
    folder.mkdir()
    for name, array in (arrays | {"add_count": n_steps, "invalid_range": [n_steps - 1, 0]}).items():
        with gzip.open(folder / f"{name}_ckpt.0.gz", "wb") as file:
            np.save(file, array)


AWR_SETTINGS = {
    "n_envs": 8,
    "n_interactions_per_epoch": 1024,
    "replay_capacity": 5000,
    "n_critic_updates": 50,
    "n_actor_updates": 50,
    "actor_learning_rate": 1e-3,
    "critic_learning_rate": 3e-3,
    "normalize_observations": True,
}
SIMPLE_SETTINGS = {
    "n_interactions_per_epoch": 500,
    "n_world_model_updates": 300,
    "n_simulated_epochs": 3,
    "n_passes": 4,
    "batch_size": 256,
    "learning_rate": 1e-3,
    "normalize_rewards": True,
}
# Its first epoch of updates is short, since thousands of them make any rounding grow.
MBPO_SETTINGS = {"n_interactions_per_epoch": 25, "min_replay_size": 25, "n_updates_per_round": 4}
MBPO_SETTINGS |= {"n_world_model_updates": 30, "world_model_batch_size": 128, "n_simulated_steps": 1000}
TASKS = {
    "loop-cnn": Task(classifier, 10, ACCURACY, 0.9),
    "loop-transformer": Task(language_model, 15, ACCURACY, 0.5),
    "ppo-compiled": Task(ppo(), 30, SAMPLED, 100),
    "ppo-host": Task(ppo(env_backend="gymnasium"), 30, SAMPLED, 100),
    "ppo-recurrent": Task(ppo(memory="gru"), 30, SAMPLED, 100),
    "dqn-compiled": Task(dqn(), 40, GREEDY, 100),
    "dqn-host-prioritized": Task(dqn(replay_location="host", priority_exponent=0.6), 40, GREEDY, 100),
    "dqn-quantiles": Task(dqn(n_quantiles=16), 40, GREEDY, 100),
    "sac": Task(functools.partial(on_pendulum, rl.SAC), 40, GREEDY, -600),
    "td3": Task(functools.partial(on_pendulum, rl.TD3), 40, GREEDY, -600),
    "iql": Task(functools.partial(on_pendulum, rl.IQL), 80, GREEDY, -600),
    "mbpo": Task(
        functools.partial(on_pendulum, world_model.MBPO, **MBPO_SETTINGS), 120, GREEDY, -600, n_first_epochs=2
    ),
    "awr": Task(functools.partial(on_cartpole, rl.AWR, **AWR_SETTINGS), 30, SAMPLED, 100),
    "cloning": Task(cloning, 20, SAMPLED, 100),
    "simple": Task(
        functools.partial(on_cartpole, world_model.SimPLe, **SIMPLE_SETTINGS), 10, SAMPLED, 100, n_first_epochs=2
    ),
}


def flat_weights(trainer):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(trainer.state.weights)])


def state_bytes(trainer):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(trainer.state)]


def learn(task, make):
    """The first two epochs compile every program, evaluation's too. The rest is timed, with its evaluations."""
    start = time.perf_counter()
    with make("learn") as trainer:
        trainer.evaluate()
        trainer.run_until(n_epochs=2)
        warm, warm_step = time.perf_counter(), trainer.step
        trainer.run_until(n_epochs=task.n_epochs)
        seconds = time.perf_counter() - warm
        untrained, *scores = (value for _, value in trainer.history.get("eval", task.tag))
        return {
            "start_up": warm - start,
            "speed": (trainer.step - warm_step) / seconds,
            "untrained": untrained,
            "score": max(scores),
            "bar": task.bar,
            "device": f"{jax.devices()[0].device_kind} ({jax.default_backend()})",
        }


def begin(task, trainer):
    before = flat_weights(trainer)
    trainer.run_until(n_epochs=task.n_first_epochs)
    return {"before": before, "after": flat_weights(trainer), "step": trainer.step}


def reference(task, make):
    with make("reference") as trainer:
        return begin(task, trainer)


def stop(task, make):
    """Leaves a run once its weights have moved, and then makes the same run two epochs further without a stop."""
    with make("stopped") as trainer:
        result = begin(task, trainer)
        trainer.reset(None)
        trainer.run_until(n_epochs=task.n_first_epochs + 2)
        return result | {"state": state_bytes(trainer)}


def resume(task, make):
    with make("stopped") as trainer:
        step = trainer.step
        trainer.run_until(n_epochs=task.n_first_epochs + 2)
        return {"step": step, "state": state_bytes(trainer)}


def main():
    stage, folder, seed, *names = sys.argv[1:]
    folder, function = Path(folder), {each.__name__: each for each in (learn, reference, stop, resume)}[stage]
    logging.basicConfig(format="%(message)s")
    if stage == "learn":
        write_play(folder / "play")
    (folder / stage).mkdir()
    for name in names:

        def make(run, name=name):
            return TASKS[name].make(folder / name / run, random_seed=int(seed), n_devices=1)

        print(f"{stage}: {name}", file=sys.stderr)
        try:
            (folder / stage / f"{name}.pkl").write_bytes(pickle.dumps(function(TASKS[name], make)))
        except Exception:  # The other tasks still have something to tell.
            traceback.print_exc()


if __name__ == "__main__":
    main()
