"""Trains on recorded CartPole play, with behaviour cloning as the baseline. Finished runs are reused.

Each seed has its own datasets: all that a 200k-step run of `dqn_cartpole` played, and 100k steps of random play.
"""

import argparse
from pathlib import Path

import numpy as np
from common import describe_machine, print_table, run, traxel_command
from scoring import mean_return

from traxel import load_policy, rl

ENV = "CartPole-v1"
N_SEEDS = 3
SLOWER_PLAYER = [
    "steps=200_000",
    "DQN.n_updates_per_round=2",
    "DQN.replay_capacity=200_000",
    "learning_rate/linear_decay.decay_steps=200_000",
    "exploration_rate/linear_decay.decay_steps=20_000",
]


def training_play(folder, seed):
    dump = f"DQN.trajectory_dump_dir='{folder}/data'"
    run(traxel_command("dqn_cartpole", folder / "player", f"random_seed={seed}", dump, *SLOWER_PLAYER))


def random_play(folder, seed):
    never_learning = {"exploration_rate": 1.0, "min_replay_size": 10**6, "replay_capacity": 10**6, "n_eval_episodes": 0}
    with rl.DQN(
        ENV, None, folder / "player", random_seed=seed, n_envs=10, trajectory_dump_dir=folder / "data", **never_learning
    ) as player:
        player.run_until(100_000)


def from_config(config, *bindings):
    return lambda folder, data, seed: run(
        traxel_command(config, folder, f"random_seed={seed}", f"dataset='{data}'", *bindings)
    )


def cloning(folder, data, seed):
    with rl.BehaviorCloning(ENV, None, folder, random_seed=seed, dataset=data, normalize_observations=True) as trainer:
        trainer.run_until(25_000)


DQN, AWR = from_config("offline_dqn_cartpole"), from_config("awr_cartpole", "AWR.replay_capacity=None")
DATASETS = {
    "training": (training_play, {"DQN": DQN, "AWR": AWR, "cloning": cloning}),
    "random": (random_play, {"DQN": DQN, "cloning": cloning}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=list(DATASETS))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/offline_scores"))
    parser.add_argument("--first_seed", type=int, default=0, help="tune on seeds other than the reported ones")
    flags = parser.parse_args()
    rows = []
    for dataset in flags.datasets:
        play, learners = DATASETS[dataset]
        scores = {name: [] for name in learners}
        for seed in range(flags.first_seed, flags.first_seed + N_SEEDS):
            folder = flags.output_dir / dataset / f"seed_{seed}"
            play(folder, seed)
            for name, learn in learners.items():
                learn(folder / name, folder / "data", seed)
                scores[name].append(mean_return(load_policy(folder / name), ENV))
        rows += [
            [dataset, name, f"{np.mean(each):.4g}", ", ".join(f"{s:.4g}" for s in each)]
            for name, each in scores.items()
        ]
    print(describe_machine())
    print_table(["Play", "Learner", "Mean", "Each seed"], rows)


if __name__ == "__main__":
    main()
