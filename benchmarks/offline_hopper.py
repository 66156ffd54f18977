"""Trains on a log of mixed quality: all that `ppo_hopper` played in its first 300k steps. Finished runs are reused."""

import argparse
from pathlib import Path

import minari
import numpy as np
from common import describe_machine, print_table, run, traxel_command
from scoring import mean_return

from traxel import load_policy, models, rl

ENV = "Hopper-v5"
N_LOGGED_STEPS = 300_000


def from_config(config):
    return lambda folder, data, seed: run(traxel_command(config, folder, f"random_seed={seed}", f"dataset='{data}'"))


def from_trainer(trainer, n_steps):
    """With the network of `offline_iql_hopper`."""

    def learn(folder, data, seed):
        settings = {"normalize_observations": True, "model": models.MLP((128, 128), out_activation=True)}
        with trainer(ENV, None, folder, random_seed=seed, dataset=data, n_eval_episodes=0, **settings) as learner:
            learner.run_until(n_steps)

    return learn


LEARNERS = {
    "cloning": from_trainer(rl.BehaviorCloning, 50_000),
    "IQL": from_config("offline_iql_hopper"),
    "TD3+BC": from_trainer(rl.TD3, 50_000),
    "AWR": from_config("offline_awr_hopper"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learners", nargs="*", default=list(LEARNERS))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/offline_hopper"))
    parser.add_argument("--n_seeds", type=int, default=3)
    parser.add_argument("--first_seed", type=int, default=0, help="tune on seeds other than the reported ones")
    flags = parser.parse_args()
    data, seeds = flags.output_dir / "data", range(flags.first_seed, flags.first_seed + flags.n_seeds)
    bindings = "random_seed=0", f"steps={N_LOGGED_STEPS}", f"PPO.trajectory_dump_dir='{data}'"
    run(traxel_command("ppo_hopper", flags.output_dir / "player", *bindings))
    rows = []
    for name in flags.learners:
        scores = []
        for seed in seeds:
            LEARNERS[name](folder := flags.output_dir / name / f"seed_{seed}", data, seed)
            scores.append(mean_return(load_policy(folder), ENV))
        rows.append([name, f"{np.mean(scores):.4g}", ", ".join(f"{score:.4g}" for score in scores)])
    episodes = [episode.rewards for episode in minari.MinariDataset(data / "data")]
    returns, lengths = [rewards.sum() for rewards in episodes], [len(rewards) for rewards in episodes]
    print(describe_machine())
    print(f"The log has {len(returns):,} episodes, with returns from {min(returns):.4g} to {max(returns):.4g}.")
    print(f"Their mean is {np.mean(returns):.4g}, or {np.average(returns, weights=lengths):.4g} weighted by length.")
    print_table(["Learner", "Mean", "Each seed"], rows)


if __name__ == "__main__":
    main()
