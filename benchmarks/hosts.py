"""Times two hosts of one core each against one such host, where the environments are the cost. Needs Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import gymnasium
import workloads
from common import describe_machine, free_address, print_table

from traxel import rl
from traxel.cli.cluster import on_hosts

SLOW_STEP_SECONDS = 0.001


class Slow(gymnasium.Wrapper):
    """Keeps its core busy, as a simulator would."""

    def step(self, action):
        end = time.thread_time() + SLOW_STEP_SECONDS
        while time.thread_time() < end:
            pass
        return super().step(action)


def ppo(folder):
    return rl.PPO("Hopper-v5", output_dir=folder, random_seed=0, n_envs=workloads.N_ENVS, n_eval_episodes=0)


def dqn(folder):
    return rl.DQN(
        lambda: Slow(gymnasium.make("CartPole-v1")), output_dir=folder, random_seed=0, n_envs=8, n_eval_episodes=0
    )


# A trainer at its defaults, the steps before the timing, and those timed.
WORKLOADS = {"PPO on Hopper": (ppo, 2048, 20_480), "DQN on a slow CartPole": (dqn, 2048, 3072)}


def host(name, folder, address, n_hosts, host_id):
    make, n_warm_up_steps, n_steps = WORKLOADS[name]
    flags = {"coordinator_address": address, "n_hosts": int(n_hosts), "host_id": int(host_id)}
    with on_hosts(argparse.Namespace(**flags, cluster=False, debug=False)), make(folder) as trainer:
        trainer.run(n_warm_up_steps)
        step, start = trainer.step, time.perf_counter()
        trainer.run(n_steps)
        print((trainer.step - step) / (time.perf_counter() - start))


def steps_per_second(name, n_hosts):
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--host", name, folder, free_address(), str(n_hosts)]
        cores = sorted(os.sched_getaffinity(0))
        processes = [
            subprocess.Popen(["taskset", "-c", str(cores[n]), *command, str(n)], **options) for n in range(n_hosts)
        ]
        outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit(f"A host of {name} failed.")
    return float(outputs[0].split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n_rounds", type=int, default=5)
    parser.add_argument("--host", nargs=5, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.host:
        return host(*flags.host)
    rows = []
    for name in WORKLOADS:
        one, two = zip(*([steps_per_second(name, n) for n in (1, 2)] for _ in range(flags.n_rounds)), strict=True)
        cells = [f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})" for rates in (one, two)]
        rows.append([name, *cells, f"{median(two) / median(one):.2f}x"])
    print(describe_machine())
    return print_table(["Workload", "One host", "Two hosts", "Speed-up"], rows)


if __name__ == "__main__":
    main()
