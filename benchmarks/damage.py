"""Cuts checkpoint files short or flips a bit in them, then resumes with the binary's own `main`.

A trial is right if the run names the damaged file and ends like an undamaged one, or, with no whole
checkpoint left, exits with status 2 and changes nothing.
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

SETTINGS = ("random_seed=0", "eval_frequency=5", "save_every_n=1", "MLP.layer_widths=(512, 256, 10)")
TARGETS = {
    "`model.pkl`": ["model.pkl"],
    "`model.pkl` and its kept copy": ["model.pkl", "checkpoints/15/model.pkl"],
    "its side file": ["checkpoints/15/slots-*"],
    "every checkpoint": ["model.pkl", "checkpoints/*/model.pkl"],
}


def train(folder, steps):
    """Returns the exit status and what went to stderr."""
    arguments = traxel_command("mlp_digits", folder, *SETTINGS, f"steps={steps}")[3:]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        return traxel_main(arguments), errors.getvalue()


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
    paths = [path for pattern in TARGETS[target] for path in sorted(folder.glob(pattern))]
    for path in paths:
        damage(path, rng)
    before = contents(folder)
    try:
        status, errors = train(folder, 20)
    except Exception:
        return "traceback"
    if str(paths[0]) not in errors:
        return "misread"
    if target == "every checkpoint":
        return "refused" if status == 2 and contents(folder) == before else "misread"
    return "recovered" if status == 0 and fingerprint(folder) == expected else "misread"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n_trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rng, counts = random.Random(flags.seed), {target: collections.Counter() for target in TARGETS}
    with tempfile.TemporaryDirectory() as scratch:
        original, unbroken, copy = (Path(scratch, name) for name in ("original", "unbroken", "copy"))
        train(original, 15)
        train(unbroken, 20)
        expected = fingerprint(unbroken)
        for index in range(flags.n_trials):
            target = list(TARGETS)[index % len(TARGETS)]
            counts[target][trial(shutil.copytree(original, copy), target, expected, rng)] += 1
            shutil.rmtree(copy)
    print(describe_machine())
    print_table(
        ["Damaged", "Trials", "Fell back, identical end", "Refused, untouched", "Misread", "Traceback"],
        [[t, n.total(), n["recovered"], n["refused"], n["misread"], n["traceback"]] for t, n in counts.items()],
    )
    sys.exit(any(n["misread"] or n["traceback"] for n in counts.values()))


if __name__ == "__main__":
    main()
