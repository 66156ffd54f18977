"""Kills the binary with SIGKILL at random moments, gives the same command again, and compares the end.

Each kill gets a run of its own. Every other kill waits for a save to be under way.
"""

import argparse
import collections
import contextlib
import os
import pickle
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import describe_machine, fingerprint, print_table, run, traxel_command


def short_evaluation(trainer):
    return [
        f"{trainer}.{b}" for b in ("eval_every_n=5", "n_eval_episodes=2", "max_timestep_eval=100", "save_every_n=1")
    ]


RUNS = {
    "supervised": ("mlp_digits", "steps=800", "MLP.layer_widths=(512, 256, 10)", "save_every_steps=70"),
    "compiled": ("ppo_cartpole", "n_epochs=100", *short_evaluation("PPO")),
    "Hopper": ("ppo_hopper", "n_epochs=8", "PPO.n_interactions_per_epoch=512", *short_evaluation("PPO")),
    "host CartPole": ("ppo_cartpole", "n_epochs=50", "env_backend='gymnasium'", *short_evaluation("PPO")),
    "DQN, compiled": ("dqn_acrobot", "n_epochs=8", "MLP.layer_widths=(64, 64)", *short_evaluation("DQN")),
    "AWR, host CartPole": (
        "awr_cartpole",
        "n_epochs=6",
        "env_backend='gymnasium'",
        "AWR.n_actor_updates=100",
        *short_evaluation("AWR"),
    ),
    "LunarLander, 2 workers": (
        *("ppo_lunarlander", "n_epochs=12", "PPO.n_interactions_per_epoch=1024", "PPO.n_workers=2"),
        *short_evaluation("PPO"),
    ),
}


def command_for(kind, folder):
    config, *bindings = RUNS[kind]
    return traxel_command(config, folder, "random_seed=0", *bindings)


@contextlib.contextmanager
def training(kind, folder):
    """Yields the process once it has begun to write to its folder."""
    with subprocess.Popen(command_for(kind, folder), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (folder / "config.gin").exists():
            time.sleep(0.002)
        yield process


def run_unbroken(kind, folder):
    """Returns the run's fingerprint, and for how long it writes once its programs are in the cache."""
    run(command_for(kind, folder / "cold"))
    with training(kind, folder / "warm") as process:
        start = time.monotonic()
        process.wait()
    return fingerprint(folder / "cold"), time.monotonic() - start


def is_saving(folder):
    return any(name.endswith(".partial") for _, _, names in os.walk(folder) for name in names)


def saved_step(folder):
    return pickle.loads((folder / "model.pkl").read_bytes())["step"] if (folder / "model.pkl").exists() else 0


def kill_and_resume(kind, folder, expected, seconds, aims_at_save, rng):
    """Returns what happened, as counts. A kill that comes after the run's end is drawn again."""
    for attempt in range(20):
        run_folder = folder / str(attempt)
        with training(kind, run_folder) as process:
            time.sleep(rng.uniform(0, seconds))
            while aims_at_save and process.poll() is None and not is_saving(run_folder):
                pass
            process.kill()
        if process.returncode < 0:
            was_saving, had_progress = is_saving(run_folder), saved_step(run_folder) > 0
            has_resumed = bool(re.search("^Restored step [1-9]", run(command_for(kind, run_folder)), re.MULTILINE))
            is_same = fingerprint(run_folder) == expected and has_resumed >= had_progress
            return collections.Counter(kills=1, in_save=was_saving, resumed=has_resumed, identical=is_same)
    sys.exit(f"No kill landed on the {kind} run.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n_kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    kinds = list(RUNS)[: flags.n_kills]
    counts = {kind: collections.Counter() for kind in kinds}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as threads:
        unbroken = list(threads.map(lambda kind: run_unbroken(kind, Path(scratch, kind)), kinds))

        def trial(index):
            which, rng = index % len(kinds), random.Random(f"{flags.seed}/{index}")
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                return kinds[which], kill_and_resume(kinds[which], Path(folder), *unbroken[which], index % 2, rng)

        for kind, outcome in threads.map(trial, range(flags.n_kills)):
            counts[kind].update(outcome)
    print(describe_machine())
    print_table(
        ["Run", "Kills", "With a file half written", "Went on from after step 0", "Identical ends"],
        [[kind, *(int(n[key]) for key in ("kills", "in_save", "resumed", "identical"))] for kind, n in counts.items()],
    )
    sys.exit(any(n["identical"] < n["kills"] for n in counts.values()))


if __name__ == "__main__":
    main()
