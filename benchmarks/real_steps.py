"""Counts the real steps that a world model saves: those until an evaluation first reaches a fixed score.

The model's data counts among them. Finished runs are reused, so the same command goes on after an interruption.
"""

import argparse
import math
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import numpy as np
from common import describe_machine, print_table, run, traxel_command
from scoring import mean_return

import traxel

RETURN = "eval", "eval/raw_reward_mean/temperature_0.0"


class Method(NamedTuple):
    """A shipped config and its changes. With `model_data`, `world_model_pendulum` first learns from so many steps."""

    name: str
    config: str
    bindings: tuple[str, ...] = ()
    model_data: int = 0
    model_updates: int = 0
    stops_at_score: bool = False

    @property
    def trainer(self):
        return self.config.partition("_")[0].upper().replace("SIMPLE", "SimPLe")


class Task(NamedTuple):
    """The first method is the baseline."""

    env: str
    score: float
    n_eval_episodes: int
    methods: tuple[Method, ...]
    seeds: range = range(5)


def tuned_ppo(steps, n_envs, epoch, batch_size, n_passes, rate, gamma, *others, stops_at_score=True):
    """The best that a search found on seeds from 100 on."""
    settings = {"n_envs": n_envs, "n_interactions_per_epoch": epoch, "batch_size": batch_size, "n_passes": n_passes}
    settings |= {"learning_rate": rate, "gamma": gamma, "eval_every_n": max(1, 256 // epoch)}
    settings |= {"normalize_observations": True, "normalize_rewards": True}
    bindings = f"steps={steps}", "optax.adam.eps=1e-8", *(f"PPO.{name}={x}" for name, x in settings.items()), *others
    return Method("PPO from scratch, tuned", "ppo_pendulum", bindings, stops_at_score=stops_at_score)


def imagining_ppo(model_data, model_updates, *bindings):
    return Method("PPO from a world model", "ppo_pendulum_from_world_model", bindings, model_data, model_updates)


def sac(name, steps, n_updates):
    """It has the networks, rates and batches of MBPO's config."""
    settings = {"n_updates_per_round": n_updates, "batch_size": 128, "min_replay_size": 250}
    settings |= {"n_interactions_per_epoch": 250, "eval_every_n": 1}
    bindings = f"steps={steps}", *(f"SAC.{name}={x}" for name, x in settings.items())
    return Method(name, "sac_pendulum", bindings, stops_at_score=True)


TASKS = {
    "pendulum": Task(
        "Pendulum-v1",
        -200,
        100,
        (
            tuned_ppo(61_440, 4, 1024, 128, 30, 3e-3, 0.97, stops_at_score=False),
            imagining_ppo(1000, 3000),
            Method("AWR from a world model", "awr_pendulum_from_world_model", (), 1000, 3000),
            Method("PPO from scratch, usual settings", "ppo_pendulum", ("PPO.eval_every_n=1",)),
        ),
    ),
    "double_pendulum": Task(
        "InvertedDoublePendulum-v5",
        9100,
        5,
        (
            tuned_ppo(100_000, 4, 1024, 64, 20, 1e-3, 0.98, "PPO.initial_std=0.3"),
            imagining_ppo(
                *(3000, 4000, "PPO.n_imagined_steps=409_600", "linear_decay.initial_value=2e-3"),
                *("PPO.gamma=0.99", "PPO.initial_std=0.3"),
            ),
        ),
        seeds=range(5, 10),  # Seeds 0 to 4 have had a part in choosing these settings.
    ),
    "reacher": Task(
        "Reacher-v5",
        -5.7,
        50,
        (
            tuned_ppo(100_000, 4, 1024, 128, 30, 1e-3, 0.9, "PPO.initial_std=0.4"),
            imagining_ppo(3000, 8000, "PPO.n_imagined_steps=409_600", "PPO.gamma=0.9", "PPO.initial_std=0.4"),
        ),
    ),
    "cartpole": Task("CartPole-v1", 475, 20, (tuned_ppo(40_000, 8, 256, 64, 10, 5e-3, 0.98), imagining_ppo(600, 2000))),
    "mbpo": Task(
        "InvertedPendulum-v5",
        950,
        5,
        (sac("SAC", 40_000, 1), sac("SAC, 10 updates a step", 10_000, 10), Method("MBPO", "mbpo_inverted_pendulum")),
    ),
    "catch": Task(
        "traxel/Catch-v0",
        0.9,
        200,
        (
            Method("PPO from scratch, tuned", "ppo_catch", stops_at_score=True),
            Method("SimPLe", "simple_catch", ("steps=5400",), stops_at_score=True),
        ),
    ),
}


def train(task, method, seed, folder):
    """Returns the run's folder. The seed chooses the model's data too."""
    own = [f"{method.trainer}.n_eval_episodes={task.n_eval_episodes}"]
    if method.model_data:
        model_run = folder / f"world_model_{seed}"
        data = {"env_name": repr(task.env), "n_steps": method.model_data, "seed": seed}
        bindings = [f"episode_inputs.{name}={value}" for name, value in data.items()]
        if not (model_run / "snapshots" / str(method.model_updates)).exists():
            budget = f"steps={method.model_updates}", f"random_seed={seed}"
            run(traxel_command("world_model_pendulum", model_run, *budget, *bindings))
        own.append(f"{method.trainer}.init_policy_from_world_model_output_dir='{model_run}'")
    if method.stops_at_score:
        own.append(f"{method.trainer}.stop_at_return={task.score}")
    output_dir = folder / f"{task.methods.index(method)}_{method.config}_{seed}"
    run(
        traxel_command(
            method.config, output_dir, f"env_name='{task.env}'", f"random_seed={seed}", *method.bindings, *own
        )
    )
    return output_dir


def curve_of(method, folder):
    """Returns [point, 2]: the real steps in all, and the return."""
    return np.array(traxel.load_history(folder).get(*RETURN)) + np.array([[method.model_data, 0]])


def steps_to(score, curve):
    return next((step for step, value in curve if value >= score), math.inf)


def listed(values, form):
    return "; ".join("never" if value == math.inf else format(value, form) for value in values)


def measure(task, folder):
    """Yields a row for each method."""
    medians, curves = [], {}
    for method in task.methods:
        runs = [train(task, method, seed, folder) for seed in task.seeds]
        curves[method.name] = [curve_of(method, each) for each in runs]
        steps = [steps_to(task.score, curve) for curve in curves[method.name]]
        medians.append(median(steps))
        last = ""
        if not method.stops_at_score:
            scores = [mean_return(traxel.load_policy(each), task.env) for each in runs]
            last = f"{mean(scores):.4g} ({listed(scores, '.4g')}) at {curves[method.name][0][-1, 0]:,.0f}"
        fewer = f"{medians[0] / medians[-1]:.1f}x" if len(medians) > 1 else ""
        yield [f"{task.env}, {task.score:g}", method.name, listed(steps, ",.0f"), f"{medians[-1]:,.0f}", fewer, last]
    if not any(method.stops_at_score for method in task.methods):
        draw(task, {name: runs for name, runs in curves.items() if name.startswith("PPO")}, folder / "real_steps.png")


def draw(task, curves, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for index, (name, runs) in enumerate(curves.items()):
        steps, returns = runs[0][:, 0], np.array([curve[:, 1] for curve in runs])
        axes.plot(steps, returns.mean(axis=0), f"C{index}", label=name, marker="o" * (len(steps) < 10), markersize=4)
        axes.fill_between(steps, returns.min(axis=0), returns.max(axis=0), color=f"C{index}", alpha=0.15, linewidth=0)
    axes.axhline(task.score, color="grey", linewidth=0.8, linestyle=":")
    axes.set(xscale="log", xlabel="real steps, the world model's data included", ylabel=f"return on {task.env}")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(title=f"mean and range of {len(task.seeds)} seeds", loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/real_steps"))
    flags = parser.parse_args()
    print(describe_machine())
    rows = [row for name in flags.tasks for row in measure(TASKS[name], flags.output_dir / name)]
    print_table(["Task, score", "Method", "Real steps of each seed", "Median", "Fewer", "Last policy"], rows)


if __name__ == "__main__":
    main()
