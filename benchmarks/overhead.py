"""Measures what saving costs, and how memory and checkpoints grow in a run ten times as long.

Runs with and without saving differ by less than the noise between two runs. So the cost is an upper bound:
the saves that a run made at the default interval, each at the price of a save that is waited for, though all
but the last overlap training.
"""

import argparse
import pickle
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
from common import describe_machine, print_table, traxel_command, whole_process

from traxel import models, rl, supervised

HOPPER_NETWORK = models.MLP((256, 256), out_activation=True)
KEEP_ALL = {"random_seed": 0, "n_checkpoints_to_keep": 10**6}
SAVING_RUNS = {
    "supervised": (
        lambda folder: supervised.Loop(
            models.MLP((256, 128, 10)), supervised.TrainTask(supervised.digits().train_data), None, folder, **KEEP_ALL
        ),
        40_000,
    ),
    "compiled": (lambda folder: rl.PPO("CartPole-v1", output_dir=folder, **KEEP_ALL), 2_000_000),
    "Hopper": (lambda folder: rl.PPO("Hopper-v5", output_dir=folder, model=HOPPER_NETWORK, **KEEP_ALL), 80_000),
}
# A schedule that followed the budget would be compiled anew for each length.
GROWTH_RUNS = {
    "supervised": ("mlp_digits", 4000),
    "compiled": ("ppo_cartpole", 102_400, "linear_decay.decay_steps=1e9"),
    "Hopper": ("ppo_hopper", 10_240, "linear_decay.decay_steps=1e9"),
}


def saving_cost(make, n_steps):
    with tempfile.TemporaryDirectory() as folder, make(folder) as trainer:
        trainer.run(1)
        trainer.reset(Path(folder, "timed"))  # Compiling would only flatter the share.
        start = time.perf_counter()
        trainer.run(n_steps)
        seconds = time.perf_counter() - start
        n_saves = 1 + len(list(Path(folder, "timed").glob("checkpoints/[0-9]*")))  # The one at step 0 has no folder.
        prices = []
        for _ in range(9):
            start = time.perf_counter()
            trainer.save()
            prices.append(time.perf_counter() - start)
    price = statistics.median(prices)
    return f"{seconds:.1f} s", n_saves, f"{1000 * price:.1f} ms", f"{n_saves * price / seconds:.2%}"


def footprint(config, n_steps, *bindings):
    """Returns the peak memory in MB, and the kB of the last `model.pkl` without and with the history in it."""
    with tempfile.TemporaryDirectory() as folder:
        _, memory, _ = whole_process(traxel_command(config, folder, "random_seed=0", f"steps={n_steps}", *bindings))
        data = Path(folder, "model.pkl").read_bytes()
    history = pickle.loads(data)["history"]
    return memory, (len(data) - sum(leaf.nbytes for leaf in jax.tree.leaves(history))) / 1000, len(data) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the length of every run")
    parser.add_argument("--runs", nargs="+", choices=GROWTH_RUNS, default=list(GROWTH_RUNS))
    flags = parser.parse_args()
    scale = flags.scale
    rows, is_flat = [], True
    for name in flags.runs:
        config, n_steps, *bindings = GROWTH_RUNS[name]
        n_steps = round(n_steps * scale)
        footprint(config, 1, *bindings)  # Fills the compilation cache: compiling takes more memory than training.
        short, long = (footprint(config, n, *bindings) for n in (n_steps, 10 * n_steps))
        is_flat &= long[0] < 1.1 * short[0] and long[1] < 1.1 * short[1]
        rows.append([name, f"{n_steps:,}", *(f"{a:.0f} → {b:.0f}" for a, b in zip(short, long, strict=True))])
    print(describe_machine())
    print_table(["Run", "Steps, then 10x", "Peak MB", "`model.pkl` kB, history aside", "With history"], rows)
    print()
    print_table(
        ["Run", "Length", "Saves", "One save, waited for", "Share, at most"],
        [[name, *saving_cost(SAVING_RUNS[name][0], round(SAVING_RUNS[name][1] * scale))] for name in flags.runs],
    )
    sys.exit(not is_flat)


if __name__ == "__main__":
    main()
