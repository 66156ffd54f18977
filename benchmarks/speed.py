"""Times Traxel and its peers on equal work. They take turns, each in a new process, so drift hits all alike."""

import argparse
import collections
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import limits
from common import describe_machine, print_table, traxel_command, whole_process
from workloads import PPO_ENVS

HERE = Path(__file__).parent
THREAD_COUNTS = sorted({1, os.cpu_count()})

# Each peer counts at the best of its ways to run.
PEERS = {
    "SB3": [("run_sb3.py", "stable_baselines3", n) for n in THREAD_COUNTS],
    "sb3-contrib": [("run_sb3.py", "sb3_contrib", n) for n in THREAD_COUNTS],
    "SBX": [("run_sb3.py", "sbx", 1)],
    "PyTorch": [("run_torch.py", n) for n in THREAD_COUNTS],
    "Rejax": [("run_rejax.py",)],
}
SB3_IN_SUBPROCESSES = [(*way, "subprocesses") for way in PEERS["SB3"]]
LEAST_SHARE_OF_THE_BEST = 0.8
# Traxel too counts at its best, where it has a choice: of workers, and of overlapping.
OWN_WAYS = {"ppo-hopper": [(os.cpu_count() - 1, "beside"), (os.cpu_count() - 1, "beside", "async")]}
# Traxel's workload, a peer, and the peer's nearest workload.
COMPARISONS = [
    ("ppo-compiled", "SB3", "ppo-host"),
    ("ppo-compiled", "Rejax", "ppo-compiled"),
    ("ppo-host", "SB3", "ppo-host"),
    ("ppo-host", "SBX", "ppo-host"),
    ("ppo-hopper", "SB3", "ppo-hopper"),
    ("ppo-pong", "SB3", "ppo-pong"),
    ("ppo-recurrent", "sb3-contrib", "ppo-recurrent"),
    ("dqn-compiled", "Rejax", "dqn-compiled"),
    ("dqn-host", "SB3", "dqn-host"),
    ("dqn-host", "SBX", "dqn-host"),
    ("dqn-pong", "SB3", "dqn-pong"),
    ("sac-host", "SB3", "sac-host"),
    ("sac-host", "SBX", "sac-host"),
    ("sac-hopper", "SB3", "sac-hopper"),
    ("sac-hopper", "SBX", "sac-hopper"),
    ("atari-update", "PyTorch", "atari-update"),
    ("mlp", "PyTorch", "mlp"),
    ("lm", "PyTorch", "lm"),
    ("predict", "SB3", "predict"),
]
WORKLOADS = [*dict.fromkeys(workload for workload, *_ in COMPARISONS), "quick-start"]


class Reading(NamedTuple):
    """`value` is a rate, or for the quick start the seconds of the whole process."""

    value: float
    megabytes: float
    start_up_seconds: float


def own_ways(workload):
    return [("run_traxel.py", *way) for way in OWN_WAYS.get(workload, [()])]


def contenders(workload, ways, readings):
    """From the second round on, leaves out the ways that have been far behind the best."""
    jobs = [(workload, *way) for way in ways]
    rates = {job: max((reading.value for reading in readings[job]), default=0) for job in jobs}
    return [job for job in jobs if rates[job] >= LEAST_SHARE_OF_THE_BEST * max(rates.values())]


def ways_of(peer, workload):
    return PEERS[peer] + (SB3_IN_SUBPROCESSES if workload in PPO_ENVS else [])


def measure_rates(comparisons, peers, readings):
    jobs = {}
    for workload, peer, theirs in comparisons:
        jobs |= dict.fromkeys(contenders(workload, own_ways(workload), readings), sys.executable)
        jobs |= dict.fromkeys(contenders(theirs, ways_of(peer, theirs), readings), peers)
    for (workload, script, *arguments), python in jobs.items():
        launched_at = time.time()
        process = whole_process([python, HERE / script, workload, *map(str, arguments)])
        rate, ready_at = map(float, process.output.split()[-2:])
        yield (workload, script, *arguments), Reading(rate, process.megabytes, ready_at - launched_at)


def of_whole(process):
    first_step = next(seconds for seconds, line in process.lines if line.startswith("step "))
    return Reading(process.seconds, process.megabytes, first_step)


def measure_quick_start(peers):
    for script, *arguments in PEERS["SB3"]:
        process = whole_process([peers, HERE / script, "quick-start", *map(str, arguments)])
        yield ("quick-start", script, *arguments), of_whole(process)
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            command = traxel_command("ppo_cartpole", f"{folder}/{cache}", "random_seed=0")
            process = whole_process(command, JAX_COMPILATION_CACHE_DIR=f"{folder}/cache")
            yield cache, of_whole(process)


def typical(readings):
    return median(reading.value for reading in readings)


def cells(readings, unit=""):
    values, megabytes, start_ups = zip(*readings, strict=True)
    digits = 1 if median(values) < 200 else 0
    low, middle, high = (f"{pick(values):,.{digits}f}" for pick in (min, median, max))
    return f"{middle}{unit} ({low} to {high})", f"{median(start_ups):.1f} s, {max(megabytes):,.0f} MB"


def rate_rows(comparisons, readings):
    previous = None
    for workload, peer, theirs in comparisons:
        ours = max((readings[workload, *way] for way in own_ways(workload)), key=typical)
        best = max((readings[theirs, *way] for way in ways_of(peer, theirs)), key=typical)
        limit = limits.limit_of(workload)
        of_limit = f"{typical(ours) / limit:.0%} of {limit:,.0f}" if limit else ""
        own_cells = [""] * 4 if workload == previous else [f"`{workload}`", *cells(ours), of_limit]
        yield *own_cells, peer, *cells(best), f"{typical(ours) / typical(best):.2f}x"
        previous = workload


def quick_start_rows(readings):
    best = min((readings["quick-start", *way] for way in PEERS["SB3"]), key=typical)
    for cache in ("cold", "warm"):
        ratio = typical(best) / typical(readings[cache])
        own_cells = *cells(readings[cache], " s"), f"{limits.seconds_of_the_quick_start():.1f} s"
        yield f"`quick-start`, {cache}", *own_cells, "SB3", *cells(best, " s"), f"{ratio:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of an environment with peers.txt installed")
    parser.add_argument("--n_rounds", type=int, default=5)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="repeatable; all by default")
    flags = parser.parse_args()
    chosen, readings = flags.workload or WORKLOADS, collections.defaultdict(list)
    comparisons, has_quick_start = [each for each in COMPARISONS if each[0] in chosen], "quick-start" in chosen
    for _ in range(flags.n_rounds):
        quick_start = measure_quick_start(flags.peers) if has_quick_start else ()
        for job, reading in itertools.chain(measure_rates(comparisons, flags.peers, readings), quick_start):
            readings[job].append(reading)
            print(job, reading, file=sys.stderr)
    rows = [*rate_rows(comparisons, readings), *(quick_start_rows(readings) if has_quick_start else ())]
    print(describe_machine())
    print(f"Large matrices are multiplied at {2e-9 * limits.multiplications_per_second():.0f} GFLOP/s.")
    header = ["Workload", "Traxel", "Start-up, peak", "Limit", "Peer", "Its figure", "Start-up, peak", "Speed-up"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
