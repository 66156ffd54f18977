"""Trains each trainer with nothing but an environment, on ten seeds. The same command goes on after an interruption."""

import argparse
import functools
from pathlib import Path

import numpy as np
import scoring
from common import describe_machine, print_table
from references import REFERENCES

import traxel
from traxel import rl

# Each is held against the reference of the config with its name. An update of SAC or TD3 costs the most.
TASKS = {
    "ppo_cartpole": (rl.PPO, 99_328),  # The whole epochs that fit in 100k.
    "dqn_cartpole": (rl.DQN, 100_000),
    "awr_cartpole": (rl.AWR, 98_304),
    "ppo_pendulum": (rl.PPO, 299_008),
    "sac_pendulum": (rl.SAC, 10_000),
    "td3_pendulum": (rl.TD3, 12_000),
}


def row_of(task, flags):
    (trainer, n_steps), reference = TASKS[task], REFERENCES[task]
    make, folder = functools.partial(trainer, reference.env_name), flags.output_dir / f"{task}_from_{flags.first_seed}"
    (runs,) = traxel.train_group(make, folder, n_steps, n_seeds=flags.n_seeds, random_seed=flags.first_seed).values()
    scores = [scoring.mean_return(traxel.load_policy(run), reference.env_name) for run in runs]
    random = scoring.random_return(runs[0])
    solved = f"{sum(reference.is_solved_by(score, random) for score in scores)} of {len(scores)}"
    steps = traxel.inspect_run(runs[0])["step"]
    return [trainer.__name__, reference.env_name, f"{steps:,}", f"{np.mean(scores):.4g}", f"{min(scores):.4g}", solved]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/defaults"))
    parser.add_argument("--n_seeds", type=int, default=10)
    parser.add_argument("--first_seed", type=int, default=0, help="tune on seeds other than the reported ones")
    flags = parser.parse_args()
    rows = [row_of(task, flags) for task in flags.tasks]
    print(describe_machine())
    print_table(["Trainer", "Environment", "Steps", "Mean", "Worst", "Solved"], rows)


if __name__ == "__main__":
    main()
