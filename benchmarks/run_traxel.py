"""Times Traxel's PPO through its real trainer, with summaries, checkpoints and evaluation on."""

import json
import sys
import tempfile
import time

import workloads

from traxel import rl


def main(workload):
    with (
        tempfile.TemporaryDirectory() as folder,
        rl.PPO(
            "CartPole-v1",
            output_dir=folder,
            random_seed=0,
            env_backend="compiled" if workload == "ppo-compiled" else "gymnasium",
            n_envs=workloads.N_ENVS,
            n_interactions_per_epoch=workloads.ROLLOUT,
            n_passes=workloads.N_PASSES,
            batch_size=workloads.ROLLOUT // workloads.N_MINIBATCHES,
            learning_rate=workloads.LEARNING_RATE,
            # Once, as the timed run ends. The peers' timed runs do not evaluate at all.
            eval_every_n=None,
        ) as trainer,
    ):
        trainer.run(workloads.ROLLOUT)
        n_steps = workloads.COMPILED_STEPS if workload == "ppo-compiled" else workloads.HOST_STEPS
        start = time.perf_counter()
        trainer.run(n_steps)
        rate = n_steps / (time.perf_counter() - start)
        call = workloads.microseconds_per_call(rl.load_policy(folder))
        print(json.dumps({"steps_per_second": rate, "microseconds_per_call": call}))


if __name__ == "__main__":
    main(sys.argv[1])
