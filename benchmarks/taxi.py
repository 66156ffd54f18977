"""Trains `ppo_taxi` and `dqn_taxi`, which use action masks, and counts the forbidden actions that reach Taxi.

The count covers training, its evaluations, and the loaded policy's play. The best possible mean return is about 7.9.
"""

import argparse
import collections
import contextlib
import io
import sys
import tempfile

import gin
import gymnasium
import numpy as np
from common import describe_machine, print_table, traxel_command
from scoring import FIRST_EPISODE_SEED

import traxel
from traxel.cli.main import main as run_traxel

N_EPISODES = 1000
BAR = 7
counts = collections.Counter()


class Counted(gymnasium.Wrapper):
    """Asks Taxi itself what its state allows, and not the mask that was handed out."""

    def step(self, action):
        counts.update(steps=1, forbidden=int(not self.unwrapped.action_mask(self.unwrapped.s)[action]))
        return super().step(action)


def counted_taxi():
    return Counted(gymnasium.make("Taxi-v4"))


def mean_return(policy):
    total = 0.0
    with counted_taxi() as env:
        for episode in range(N_EPISODES):
            (observation, info), is_over = env.reset(seed=FIRST_EPISODE_SEED + episode), False
            while not is_over:
                observation, reward, *ends, info = env.step(int(policy(observation, action_mask=info["action_mask"])))
                total, is_over = total + reward, any(ends)
    return total / N_EPISODES


def train(config, seed, bindings):
    """In this process, where the wrapper counts."""
    gin.clear_config()
    with tempfile.TemporaryDirectory() as folder:
        command = traxel_command(config, folder, f"random_seed={seed}", "env_name='CountedTaxi-v0'", *bindings)
        with contextlib.redirect_stdout(io.StringIO()):
            if run_traxel(command[3:]):
                sys.exit(f"{config} failed with seed {seed}.")
        return traxel.load_policy(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["ppo_taxi", "dqn_taxi"])
    parser.add_argument("--n_seeds", type=int, default=5)
    parser.add_argument("--first_seed", type=int, default=0, help="tune on seeds other than the reported ones")
    parser.add_argument("--config", action="append", default=[], help="a binding for every run")
    flags = parser.parse_args()
    gymnasium.register("CountedTaxi-v0", counted_taxi)
    rows, has_passed = [], True
    for config in flags.configs:
        counts.clear()
        scores = []
        for seed in range(flags.first_seed, flags.first_seed + flags.n_seeds):
            policy = train(config, seed, flags.config)
            scores.append(mean_return(policy))
        listed, mean = ", ".join(f"{score:.2f}" for score in scores), np.mean(scores)
        rows.append([config, f"{policy.training_step:,}", f"{mean:.2f}", listed, *(f"{n:,}" for n in counts.values())])
        has_passed &= mean >= BAR and not counts["forbidden"]
    print(describe_machine())
    print_table(["Config", "Steps", "Mean", "Each seed", "Actions counted", "Forbidden"], rows)
    sys.exit(0 if has_passed else f"A config took a forbidden action, or its mean is under {BAR}.")


if __name__ == "__main__":
    main()
