"""Cuts checkpoint files short or flips a bit in them, then resumes with the binary's own `main`.

A trial is right if the run names the damaged file and ends like an undamaged one. With no whole checkpoint left, it
must exit with status 2 and change nothing. With a segment of the replay lost, it must go on from its latest step, and
keep every checkpoint.
"""

import argparse
import collections
import contextlib
import io
import random
import shutil
import sys
import tempfile
from pathlib import Path

from common import describe_machine, fingerprint, print_table, traxel_command

from traxel.cli.main import main as traxel_main

DQN_SETTINGS = ("n_interactions_per_epoch=400", "n_updates_per_round=1", "n_eval_episodes=0", "save_every_n=1")
# Each is a config and its bindings. The damage is done after three epochs, and the resume trains a fourth.
SUPERVISED = ("mlp_digits", "eval_frequency=5", "save_every_n=1", "MLP.layer_widths=(512, 256, 10)")
WITH_A_REPLAY = ("dqn_cartpole", "DQN.checkpoints_at=(400, 800, 1200)", *(f"DQN.{each}" for each in DQN_SETTINGS))
BUDGETS = {SUPERVISED: ("steps=15", "steps=20"), WITH_A_REPLAY: ("n_epochs=3", "n_epochs=4")}
TARGETS = {
    "`model.pkl`": (SUPERVISED, ["model.pkl"]),
    "`model.pkl` and its kept copy": (SUPERVISED, ["model.pkl", "checkpoints/15/model.pkl"]),
    "its side file": (SUPERVISED, ["checkpoints/15/slots-*"]),
    "every checkpoint": (SUPERVISED, ["model.pkl", "checkpoints/*/model.pkl"]),
    "the replay's oldest segment": (WITH_A_REPLAY, ["segments/replay-0-*"]),
}
OUTCOMES = {
    "recovered": "Fell back, identical end",
    "went on": "Went on, loss reported",
    "refused": "Refused, untouched",
    "misread": "Misread",
    "traceback": "Traceback",
}


def train(run, folder, budget):
    """Returns the exit status, and what went to stdout and stderr."""
    config, *bindings = run
    arguments = traxel_command(config, folder, "random_seed=0", *bindings, budget)[3:]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()) as errors:
        return traxel_main(arguments), printed.getvalue(), errors.getvalue()


def damage(path, rng):
    data = bytearray(path.read_bytes())
    # Arrays fill nearly all of a file, so two thirds of the damage is aimed at its ends, where the structure is.
    position = rng.choice([rng.randrange(len(data)), rng.randrange(400), len(data) - 1 - rng.randrange(400)])
    if rng.random() < 0.5:
        del data[position:]
    else:
        data[position] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def trial(folder, target, expected, rng):
    run, patterns = TARGETS[target]
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    for path in paths:
        damage(path, rng)
    before = contents(folder)
    try:
        status, printed, errors = train(run, folder, BUDGETS[run][1])
    except Exception:
        return "traceback"
    if str(paths[0]) not in errors:
        return "misread"
    if target == "every checkpoint":
        return "refused" if status == 2 and contents(folder) == before else "misread"
    if run == WITH_A_REPLAY:
        kept = [folder / "checkpoints" / step / "model.pkl" for step in ("400", "800", "1200")]
        are_kept = all(path.exists() and path.read_bytes() == before[path] for path in kept)
        return "went on" if status == 0 and "Restored step 1200" in printed and are_kept else "misread"
    return "recovered" if status == 0 and fingerprint(folder) == expected else "misread"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n_trials", type=int, default=250)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rng, counts = random.Random(flags.seed), {target: collections.Counter() for target in TARGETS}
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, copy = Path(scratch, "unbroken"), Path(scratch, "copy")
        originals = {run: Path(scratch, run[0]) for run in BUDGETS}
        for run, folder in originals.items():
            train(run, folder, BUDGETS[run][0])
        train(SUPERVISED, unbroken, BUDGETS[SUPERVISED][1])
        expected = fingerprint(unbroken)
        for index in range(flags.n_trials):
            target = list(TARGETS)[index % len(TARGETS)]
            counts[target][trial(shutil.copytree(originals[TARGETS[target][0]], copy), target, expected, rng)] += 1
            shutil.rmtree(copy)
    print(describe_machine())
    print_table(
        ["Damaged", "Trials", *OUTCOMES.values()],
        [[target, n.total(), *(n[outcome] for outcome in OUTCOMES)] for target, n in counts.items()],
    )
    sys.exit(any(n["misread"] or n["traceback"] for n in counts.values()))


if __name__ == "__main__":
    main()
