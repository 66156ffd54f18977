"""Trains on goal environments with hindsight and without. The same command goes on after an interruption.

`fetch` needs gymnasium-robotics, whose release 1.4.2 fails with MuJoCo 4.2 and works with 3.3.7.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from common import describe_machine, print_table
from scoring import FIRST_EPISODE_SEED, N_EPISODES

import traxel
from traxel import models, rl

sys.path.append(str(Path(__file__).resolve().parents[1]))
from examples import bit_flipping

# The RL Zoo's settings for this task.
FETCH_SETTINGS = {
    "gamma": 0.95,
    "learning_rate": 1e-3,
    "min_replay_size": 1000,
    "normalize_observations": True,
    "model": models.MLP((64, 64), out_activation=True),
}
FETCH = "gymnasium_robotics:FetchReach-v4"
TASKS = {
    "bits": (rl.DQN, bit_flipping.BitFlipping, bit_flipping.SETTINGS, bit_flipping.N_STEPS),
    "fetch": (rl.SAC, FETCH, FETCH_SETTINGS, 20_000),
}


def success_rate(task, hindsight, seed, output_dir):
    trainer, env, settings, n_steps = TASKS[task]
    folder = output_dir / f"{task}_{hindsight}" / f"seed_{seed}"
    with trainer(env, None, folder, random_seed=seed, hindsight=hindsight, n_eval_episodes=0, **settings) as run:
        run.run_until(n_steps)
    return traxel.load_policy(folder).evaluate(env, n_episodes=N_EPISODES, seed=FIRST_EPISODE_SEED).success_rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/hindsight"))
    parser.add_argument("--n_seeds", type=int, default=3)
    parser.add_argument("--first_seed", type=int, default=0, help="tune on seeds other than the reported ones")
    flags = parser.parse_args()
    seeds, rows = range(flags.first_seed, flags.first_seed + flags.n_seeds), []
    for task in flags.tasks:
        for hindsight in ("future", None):
            rates = [success_rate(task, hindsight, seed, flags.output_dir) for seed in seeds]
            rows.append([task, hindsight, f"{np.mean(rates):.1%}", ", ".join(f"{rate:.0%}" for rate in rates)])
    print(describe_machine())
    print_table(["Task", "Hindsight", "Success", "Each seed"], rows)


if __name__ == "__main__":
    main()
