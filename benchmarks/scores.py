"""Trains shipped configs with the binary, then scores what `load_policy` or `load_model` gives back.

Policies play Gymnasium's own environments, never the twins. Finished runs are reused, so the same command
goes on after an interruption.
"""

import argparse
import lzma
import pickle
from pathlib import Path

import gymnasium
import numpy as np
from common import describe_machine, print_table, run, traxel_command

import traxel
from traxel.supervised import bits_per_token, digits, fashion_mnist, text_files

N_SEEDS = {
    "mlp_digits": 3,
    "mlp_fashion_mnist": 3,
    "cnn_fashion_mnist": 1,
    "transformer_lm_text": 1,
    "ppo_cartpole": 5,
    "ppo_pendulum": 3,
    "ppo_acrobot": 3,
    "ppo_mountaincar": 3,
    "ppo_lunarlander": 1,
    "ppo_hopper": 1,
    "ppo_halfcheetah": 1,
    "dqn_cartpole": 3,
    "dqn_acrobot": 3,
    "dqn_mountaincar": 3,
    "awr_cartpole": 3,
    "awr_lunarlander": 3,
    "awr_hopper": 3,
}
BOOK = "/usr/share/dictd/devil.dict.dz"
N_EPISODES = 100
FIRST_EPISODE_SEED = 10_000


def mean_return(folder, env_name):
    policy, total = traxel.load_policy(folder), 0.0
    with gymnasium.make(env_name) as env:
        for episode in range(N_EPISODES):
            observation, _ = env.reset(seed=FIRST_EPISODE_SEED + episode)
            is_over = False
            while not is_over:
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total, is_over = total + reward, terminated or truncated
    return total / N_EPISODES


def held_out_accuracy(folder, inputs):
    model, (images, labels) = traxel.load_model(folder), inputs.eval_data
    return np.mean(np.concatenate([model(part).argmax(axis=1) for part in np.array_split(images, 20)]) == labels)


def bits_per_byte(folder):
    windows, _, is_real = held_out = text_files(BOOK, length=64).eval_data
    text = bytes(windows[is_real])
    print(f"xz -9 takes {8 * len(lzma.compress(text, preset=9)) / len(text):.3f} bits for each of {len(text):,} bytes.")
    return traxel.load_model(folder).evaluate(held_out, [bits_per_token])["bits_per_token"]


def train_and_score(config, seed, flags):
    folder = flags.output_dir / config / f"seed_{seed}"
    run(traxel_command(config, folder, f"random_seed={seed}", *flags.config))
    record = pickle.loads((folder / "model.pkl").read_bytes())
    if env_name := record["settings"].get("env_name"):
        return record["step"], mean_return(folder, env_name)
    if config.endswith("text"):
        return record["step"], bits_per_byte(folder)
    return record["step"], held_out_accuracy(folder, digits() if config.endswith("digits") else fashion_mnist())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=list(N_SEEDS))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/scores"))
    parser.add_argument("--first_seed", type=int, default=0, help="tune on seeds other than the reported ones")
    parser.add_argument("--config", action="append", default=[], help="a binding for every run")
    flags = parser.parse_args()
    rows = []
    for config in flags.configs:
        seeds = range(flags.first_seed, flags.first_seed + N_SEEDS[config])
        steps, scores = zip(*(train_and_score(config, seed, flags) for seed in seeds), strict=True)
        rows.append([f"`{config}`", f"{steps[0]:,}", f"{np.mean(scores):.4g}", ", ".join(f"{s:.4g}" for s in scores)])
    print(describe_machine())
    print_table(["Config", "Steps", "Mean", "Each seed"], rows)


if __name__ == "__main__":
    main()
