"""Times Jaxboard beside tensorboardX: scalars a second, and what logging 20 device values adds to a training step.

Each library has a process of its own, and they take turns. Flushing and closing are in every reading.
"""

import argparse
import collections
import contextlib
import statistics
import subprocess
import sys
from pathlib import Path

from common import describe_machine, print_table

RATES = {"scalar": "Scalars a second, one a call", "dict": "Scalars a second, 20 at a step"}
STEPS = {"every-100": "Added to an `mlp` step, every 100 steps", "every-step": "Added to an `mlp` step, every step"}


def measure(pythons, n_rounds):
    """Returns the readings of each (job, library), one for each round."""
    readings = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        runner = Path(__file__).with_name("run_writers.py")
        processes = {
            library: stack.enter_context(subprocess.Popen([python, runner, library], **pipes))
            for library, python in pythons.items()
        }
        for index in range(n_rounds + 1):
            for job in RATES | STEPS:
                counts = set()
                for library in sorted(processes, reverse=index % 2 == 1):
                    print(job, file=processes[library].stdin, flush=True)
                    if not (answer := processes[library].stdout.readline().split()):
                        sys.exit(f"{library} failed at {job}.")
                    counts.add(answer[0])
                    if index:  # The first round imports and compiles.
                        readings[job, library].append([float(each) for each in answer[1:]])
                if len(counts) > 1:
                    sys.exit(f"The libraries wrote different numbers of scalars at {job}: {counts}.")
    return readings


def spread(numbers, style):
    return f"{statistics.median(numbers):{style}} ({min(numbers):{style}} to {max(numbers):{style}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of an environment with peers.txt installed")
    parser.add_argument("--n_rounds", type=int, default=5)
    flags = parser.parse_args()
    pythons = {"jaxboard": sys.executable, "tensorboardX": flags.peers}
    readings = measure(pythons, flags.n_rounds)
    rows = []
    for job, title in RATES.items():
        ours, theirs = ([rate for (rate,) in readings[job, library]] for library in pythons)
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        rows.append([title, spread(ours, ",.0f"), spread(theirs, ",.0f"), spread(ratios, ".1f")])
    for job, title in STEPS.items():
        shares = ([logged / plain - 1 for plain, logged in readings[job, library]] for library in pythons)
        rows.append([title, *(spread(each, ".1%") for each in shares), ""])
    plain = ([1000 * plain for plain, _ in readings["every-100", library]] for library in pythons)
    rows.append(["An `mlp` step alone, ms", *(spread(each, ".2f") for each in plain), ""])
    print(describe_machine())
    print_table([f"Median (range) of {flags.n_rounds} rounds", "Jaxboard", "tensorboardX", "Ratio"], rows)


if __name__ == "__main__":
    main()
