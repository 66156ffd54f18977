"""Times 16 seeds against cold solo runs, which needs an idle machine; and kills one of two hosts in mid-run."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import describe_machine, fingerprint, free_address, print_table, traxel_command, whole_process
from scoring import mean_return

from traxel import load_policy
from traxel.results.statistics import interquartile_mean

N_SEEDS, N_SOLO_RUNS = 16, 3
ON_HOSTS = {
    "mlp_digits": ["steps=300"],
    "ppo_cartpole": ["steps=1536", "env_backend='gymnasium'"],
    "dqn_cartpole": ["steps=3000", "DQN.n_updates_per_round=1"],
}


def seeds(root):
    def cold(name, seed, *flags):
        command = [*traxel_command("ppo_cartpole", root / name, f"random_seed={seed}"), *flags]
        return whole_process(command, JAX_COMPILATION_CACHE_DIR=str(root / f"{name}_cache"))

    solo = median(cold(f"solo_{seed}", seed)[0] for seed in range(N_SOLO_RUNS))
    seconds, memory, _ = cold("group", 0, f"--n_seeds={N_SEEDS}")
    scores = [mean_return(load_policy(root / "group" / f"seed_{seed}"), "CartPole-v1") for seed in range(N_SEEDS)]
    row = [
        f"{seconds:.0f} s, {memory:.0f} MB",
        f"{solo:.1f} s",
        f"{seconds / (N_SEEDS * solo):.2f}",
        "{:.4g} ({:.4g} to {:.4g})".format(*interquartile_mean(scores)),
    ]
    print_table([f"{N_SEEDS} seeds", "One cold run", f"Share of {N_SEEDS} such", "Interquartile mean"], [row])


def start_hosts(config, folder):
    flags = [f"--coordinator_address={free_address()}", "--n_hosts=2"]
    command = traxel_command(config, folder, "random_seed=0", *ON_HOSTS[config])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return [
        subprocess.Popen([*command, *flags, f"--host_id={n}"], env=environment, stdout=subprocess.DEVNULL)
        for n in (0, 1)
    ]


def hosts(root):
    rows = []
    for victim, config in enumerate(ON_HOSTS, start=1):
        broken, unbroken = root / config / "broken", root / config / "unbroken"
        processes = start_hosts(config, broken)
        while not (broken / "model.pkl").exists() and processes[0].poll() is None:
            time.sleep(0.01)
        processes.pop(victim % 2).kill()
        killed_at = time.monotonic()
        status, seconds = processes[0].wait(), time.monotonic() - killed_at
        for folder in (broken, unbroken):
            if any([process.wait() for process in start_hosts(config, folder)]):  # noqa: C419
                sys.exit(f"The hosts of {folder} failed.")
        rows.append(
            [
                f"`{config}`",
                victim % 2,
                f"{seconds:.1f} s, with status {status}",
                "yes" if fingerprint(broken) == fingerprint(unbroken) else "NO",
            ]
        )
    print_table(["Config", "Host killed", "The other ended after", "Identical to unbroken"], rows)


def main():
    parts = {part.__name__: part for part in (seeds, hosts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    print(describe_machine())
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as root:
            parts[name](Path(root))


if __name__ == "__main__":
    main()
