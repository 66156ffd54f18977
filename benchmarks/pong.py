"""Trains `ppo_atari` on Pong until 20 fresh games average above -10. The same command goes on after an interruption."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from common import describe_machine, run, traxel_command

import traxel

TARGET = -10
N_GAMES = 20
STAGE = 102_400
MAX_STEPS = 2_000_000
# The decays are those of the config's whole budget, and not of the first stage's.
BINDINGS = ("random_seed=0", "linear_decay.decay_steps=1e7", "PPO.n_eval_episodes=1")


def latest_training_mean(folder):
    history = traxel.load_history(folder)
    means, counts = (dict(history.get("rl", tag)) for tag in ("rl/avg_return", "rl/n_trajectories"))
    return np.mean([mean for step, mean in means.items() for _ in range(int(counts[step]))][-N_GAMES:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/pong"))
    folder = parser.parse_args().output_dir
    print(describe_machine())
    first = traxel.load_policy(folder).training_step if (folder / "model.pkl").exists() else 0
    for steps in range(max(first + -first % STAGE, STAGE), MAX_STEPS, STAGE):
        run(traxel_command("ppo_atari", folder, f"steps={steps}", *BINDINGS))
        mean = latest_training_mean(folder)
        print(f"{steps:,} steps: {mean:.2f} over the last {N_GAMES} training games", flush=True)
        if mean > TARGET:
            flags = [f"--n_episodes={N_GAMES}", "--temperature=1", "--json"]
            mean = json.loads(run([sys.executable, "-m", "traxel", "evaluate", folder, *flags]))["mean"]
            print(f"{steps:,} steps: {mean:.2f} over {N_GAMES} fresh games", flush=True)
            if mean > TARGET:
                return
    sys.exit(f"The mean did not pass {TARGET} within {MAX_STEPS:,} steps.")


if __name__ == "__main__":
    main()
