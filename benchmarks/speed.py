"""Times Traxel and its peers on equal work. They take turns, each in a new process, so drift hits all alike."""

import argparse
import collections
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import describe_machine, print_table, run, traxel_command, whole_process

HERE = Path(__file__).parent
THREAD_COUNTS = sorted({1, os.cpu_count()})

# Each peer counts at the best of its ways to run.
PEERS = {
    "SB3": [("run_sb3.py", "stable_baselines3", n) for n in THREAD_COUNTS],
    "SB3 with subprocesses": [("run_sb3.py", "stable_baselines3", 1, "subprocesses")],
    "SBX": [("run_sb3.py", "sbx", 1)],
    "PyTorch": [("run_torch.py", n) for n in THREAD_COUNTS],
    "Rejax": [("run_rejax.py",)],
}
# So does Traxel, where it has a choice: of workers, and of overlapping.
OWN_WAYS = {"ppo-hopper": [(os.cpu_count() - 1, "beside"), (os.cpu_count(), "async")]}
# Traxel's workload, a peer, and the peer's nearest workload.
COMPARISONS = [
    ("ppo-compiled", "SB3", "ppo-host"),
    ("ppo-compiled", "Rejax", "ppo-compiled"),
    ("ppo-host", "SB3", "ppo-host"),
    ("ppo-hopper", "SB3", "ppo-hopper"),
    ("ppo-hopper", "SB3 with subprocesses", "ppo-hopper"),
    ("dqn-compiled", "Rejax", "dqn-compiled"),
    ("dqn-host", "SB3", "dqn-host"),
    ("dqn-host", "SBX", "dqn-host"),
    ("dqn-pong", "SB3", "dqn-pong"),
    ("mlp", "PyTorch", "mlp"),
    ("lm", "PyTorch", "lm"),
    ("predict", "SB3", "predict"),
]
WORKLOADS = [*dict.fromkeys(workload for workload, *_ in COMPARISONS), "quick-start"]


def own_ways(workload):
    return [("run_traxel.py", *way) for way in OWN_WAYS.get(workload, [()])]


def measure_rates(comparisons, peers, readings):
    jobs = {}
    for workload, peer, theirs in comparisons:
        jobs |= {(workload, *way): sys.executable for way in own_ways(workload)} | {
            (theirs, *way): peers for way in PEERS[peer]
        }
    for (workload, script, *arguments), python in jobs.items():
        printed = run([python, HERE / script, workload, *map(str, arguments)])
        readings[workload, script, *arguments].append(float(printed.splitlines()[-1]))
        print(workload, script, *arguments, printed.splitlines()[-1], file=sys.stderr)


def measure_start(peers, readings):
    for script, *arguments in PEERS["SB3"]:
        readings["start", script, *arguments].append(
            whole_process([peers, HERE / script, "quick-start", *map(str, arguments)])
        )
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            command = traxel_command("ppo_cartpole", f"{folder}/{cache}", "random_seed=0")
            readings[cache].append(whole_process(command, JAX_COMPILATION_CACHE_DIR=f"{folder}/cache"))


def with_spread(values, digits=0):
    return "{:,.{n}f} ({:,.{n}f} to {:,.{n}f})".format(median(values), min(values), max(values), n=digits)


def rate_rows(comparisons, readings):
    for workload, peer, theirs in comparisons:
        ours, best = (
            max((readings[workload, *way] for way in own_ways(workload)), key=median),
            max((readings[theirs, *way] for way in PEERS[peer]), key=median),
        )
        yield (
            f"`{workload}`, a second",
            with_spread(ours),
            f"{peer}: {with_spread(best)}",
            f"{median(ours) / median(best):.2f}x",
        )


def start_rows(readings):
    def cell(pairs):
        return f"{with_spread([seconds for seconds, _ in pairs], 1)} s, {max(memory for _, memory in pairs):.0f} MB"

    def typical(pairs):
        return median(seconds for seconds, _ in pairs)

    sb3 = min((readings["start", *way] for way in PEERS["SB3"]), key=typical)
    for cache in ("cold", "warm"):
        yield (
            f"`quick-start`, {cache}",
            cell(readings[cache]),
            f"SB3: {cell(sb3)}",
            f"{typical(sb3) / typical(readings[cache]):.2f}x",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of an environment with peers.txt installed")
    parser.add_argument("--n_rounds", type=int, default=3)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="repeatable; all by default")
    flags = parser.parse_args()
    chosen, readings = flags.workload or WORKLOADS, collections.defaultdict(list)
    comparisons = [comparison for comparison in COMPARISONS if comparison[0] in chosen]
    for _ in range(flags.n_rounds):
        measure_rates(comparisons, flags.peers, readings)
        if "quick-start" in chosen:
            measure_start(flags.peers, readings)
    rows = [*rate_rows(comparisons, readings), *(start_rows(readings) if "quick-start" in chosen else ())]
    print(describe_machine())
    print_table(["Workload", "Traxel", "Peer", "Speed-up"], rows)


if __name__ == "__main__":
    main()
