"""Tunes PPO on Pendulum: what a study finds, its time against Optuna with SB3, and whether kills change it."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import describe_machine, print_table, run, traxel_command, whole_process
from scoring import score

from traxel.results.statistics import interquartile_mean
from traxel.trainer.checkpoints.reading import read_checkpoint

SEARCH = "PPO.learning_rate=log(1e-5, 1e-2)", "PPO.gamma=[0.9, 0.95, 0.99]", "PPO.lambda_=uniform(0.8, 1)"
POOR_SETTINGS = "PPO.learning_rate=3e-4", "PPO.gamma=0.99"  # Stable-Baselines3's defaults.
SCORE = "eval/raw_reward_mean/temperature_0.0"
SHARES_BETWEEN_KILLS = 0.15, 0.25, 0.3  # Of the time that the whole study took.


def command(folder, seed):
    return [
        *(sys.executable, "-m", "traxel", "tune", "--config_file=ppo_pendulum", f"--output_dir={folder}"),
        *(f"--config=train_rl.random_seed={seed}", *(f"--search={each}" for each in SEARCH)),
    ]


def scores_of(group):
    """The interquartile mean of the runs' last evaluations, and of 100 episodes each as scores.py plays them."""
    runs = sorted(group.glob("seed_*"))
    last = [read_checkpoint(path).history["eval"][SCORE]["values"][-1] for path in runs]
    return [f"{interquartile_mean(each).value:.1f}" for each in (last, [score("ppo_pendulum", path) for path in runs])]


def row_of(name, folder, seconds):
    best = json.loads((folder / "best.json").read_text())
    steps = sum(read_checkpoint(path.parent).step for path in folder.glob("*/*/seed_*/model.pkl"))
    return name, f"{seconds:.0f}", f"{steps:,}", *scores_of(folder / best["group"]), best["settings"]


def cold_study(folder, seed):
    seconds = whole_process(command(folder, seed), JAX_COMPILATION_CACHE_DIR=f"{folder}-cache").seconds
    return seconds, row_of(f"Traxel, seed {seed}", folder, seconds)


def killed_study(folder, seed, whole_seconds):
    start = time.perf_counter()
    for share in SHARES_BETWEEN_KILLS:
        with subprocess.Popen(command(folder, seed), stdout=subprocess.DEVNULL) as process:
            time.sleep(share * whole_seconds)
            if process.poll() is not None:
                sys.exit("The study ended before it could be killed.")
            process.kill()
    run(command(folder, seed))
    return row_of(f"Traxel, seed {seed}, killed three times", folder, time.perf_counter() - start)


def without_a_study(name, folder, *bindings):
    """On the fresh seeds of the first study."""
    run([*traxel_command("ppo_pendulum", folder, *bindings, "random_seed=3"), "--n_seeds=5"])
    return name, "", "", *scores_of(folder), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of an environment with peers.txt; without it, only Traxel runs")
    parser.add_argument("--n_studies", type=int, default=3)
    flags = parser.parse_args()
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        poor = without_a_study("The poor settings", root / "poor", *POOR_SETTINGS)
        shipped = without_a_study("The RL Zoo's settings", root / "shipped")
        seconds, rows = zip(*(cold_study(root / str(seed), seed) for seed in range(flags.n_studies)), strict=True)
        rows = [poor, shipped, *rows, killed_study(root / "killed", 0, seconds[0])]
        whole, killed = ((root / name / "trials.csv").read_text().splitlines()[1:] for name in ("0", "killed"))
    if flags.peers:
        process = whole_process([flags.peers, Path(__file__).with_name("run_optuna.py")])
        peer = json.loads(process.output)
        steps, last = peer.pop("steps"), peer.pop("score")
        rows.append(("Optuna with SB3", f"{process.seconds:.0f}", f"{steps:,}", f"{last:.1f}", "", peer))
    print_table(["Study", "Seconds", "Steps", "Last evaluation", "100 episodes", "Best settings"], rows)
    n_finished = sum(line.split(",")[1] in ("complete", "pruned") for line in killed)
    print(f"The killed study has {n_finished} finished trials. Its table equals the whole one's: {whole == killed}.")
    sys.exit(whole != killed)


if __name__ == "__main__":
    main()
