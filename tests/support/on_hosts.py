"""One of two hosts. It trains each case unbroken and then broken; or, the second time, ends the broken ones."""

import argparse
import contextlib
import json
import signal
import sys
from pathlib import Path

import numpy as np
import optax

from tests.support.resumable import Saboteur, gan
from tests.support.runs import blobs, small_dqn, small_ppo
from traxel import models, supervised
from traxel.cli.cluster import on_hosts
from traxel.trainer.distributed import hosts

N_STEPS = 96
looked_up = []


def loop(folder, **settings):
    inputs, labels = blobs(101)
    data = supervised.Pipeline(
        range(101), preprocess=lambda n: looked_up.append(n) or (inputs[n], labels[n]), n_prefetched_batches=0
    )
    task = supervised.TrainTask(data, batch_size=8)
    eval_task = supervised.EvalTask((inputs, np.arange(101.0)), {"mean": lambda outputs, targets: targets}, 8)
    return supervised.Loop(
        models.MLP((8, 3), dropout=0.1), task, eval_task, folder, shard_weights=True, eval_frequency=16, **settings
    )


CASES = {
    "loop": loop,
    "gan": gan,
    "ppo": lambda folder, **settings: small_ppo(
        "CartPole-v1", folder, env_backend="gymnasium", n_eval_episodes=1, **settings
    ),
    "dqn": lambda folder, **settings: small_dqn("CartPole-v1", folder, **settings),
}


def first_time(root, is_victim):
    report = {}
    for case, make in CASES.items():
        saboteur = Saboteur([signal.SIGTERM] * is_victim, -1, "training")
        trainer = make(root / "whole" / case, random_seed=0, monitor=saboteur)
        looked_up.clear()
        trainer.run_until(N_STEPS)
        report.setdefault("first_examples", looked_up[:48])
        trainer.reset(root / "broken" / case)
        saboteur.step = 32
        with contextlib.suppress(SystemExit):
            trainer.run_until(N_STEPS)
        report[case] = trainer.step
        report.setdefault("splits_updates", []).append(trainer.devices.splits_updates)
        report.setdefault("weights", []).append(float(optax.tree.sum(hosts.fetch(trainer.state.weights))))
    report["gathered"] = [len(each) for size in (0, 100_000) for each in hosts.gather(bytes(size * is_victim))]
    (root / f"report_{int(is_victim)}.json").write_text(json.dumps(report))
    trainer.reset(root / "broken" / "dqn")
    saboteur.signals, saboteur.step = [signal.SIGKILL] * is_victim, 64
    trainer.run_until(N_STEPS)


if __name__ == "__main__":
    root, address, host_id, time = sys.argv[1:]
    with on_hosts(
        argparse.Namespace(coordinator_address=address, n_hosts=2, host_id=int(host_id), cluster=False, debug=False)
    ):
        if time == "first":
            first_time(Path(root), host_id == "1")
        for case, make in CASES.items():
            with make(Path(root, "broken", case), random_seed=0) as trainer:
                trainer.run_until(N_STEPS)
