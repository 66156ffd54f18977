"""Times Traxel through its real trainers, with summaries and checkpoints on."""

import sys
import tempfile

import workloads
from flax import linen

import traxel
from traxel import models, rl, supervised

OWN_PPO_SETTINGS = {
    "ppo-recurrent": {"memory": "lstm", "memory_size": workloads.MEMORY_SIZE},
    "ppo-pong": {"two_towers": False, "len_history_for_policy": 4, "clip_rewards": True, "n_eval_episodes": 0},
}


def ppo(workload, folder, n_workers="0", *modes):
    return rl.PPO(
        workloads.PPO_ENVS.get(workload, "CartPole-v1"),
        n_workers=int(n_workers),
        async_mode="async" in modes,
        work_beside_workers="beside" in modes,
        output_dir=folder,
        random_seed=0,
        env_backend={"ppo-compiled": "compiled", "ppo-pong": "ale"}.get(workload, "gymnasium"),
        n_envs=workloads.N_ENVS,
        **OWN_PPO_SETTINGS.get(workload, {}),
        n_interactions_per_epoch=workloads.ROLLOUT,
        n_passes=workloads.N_PASSES,
        batch_size=workloads.ROLLOUT // workloads.N_MINIBATCHES,
        learning_rate=workloads.LEARNING_RATE,
        normalize_rewards=False,
        # Once, as the timed run ends. The peers' timed runs do not evaluate at all.
        eval_every_n=None,
    )


def dqn(workload, folder):
    work, is_pong = workloads.DQN[workload], workload == "dqn-pong"
    return rl.DQN(
        workloads.PONG if is_pong else "CartPole-v1",
        output_dir=folder,
        random_seed=0,
        env_backend="compiled" if workload == "dqn-compiled" else "gymnasium",
        n_envs=work["n_envs"],
        batch_size=work["batch_size"],
        n_interactions_per_round=work["steps_per_update"],
        n_updates_per_round=1,
        model=None if is_pong else models.MLP((64, 64), out_activation=True, kernel_init="fan_in_uniform"),
        n_step_return=1,
        double=False,
        loss="huber",
        learning_rate=workloads.LEARNING_RATE,
        replay_capacity=work["capacity"],
        min_replay_size=workloads.WARM_UP_STEPS,
        target_sync_steps=workloads.TARGET_SYNC_STEPS,
        exploration_rate=workloads.EXPLORATION_RATE,
        n_eval_episodes=0,
        **({"len_history_for_policy": 4, "clip_rewards": True, "n_interactions_per_epoch": 200} if is_pong else {}),
    )


def sac_steps_per_second(workload, folder):
    shortened = {"n_interactions_per_epoch": workloads.SAC_WARM_UP_STEPS, "n_eval_episodes": 0}
    with rl.SAC(
        workloads.SAC_ENVS[workload], output_dir=folder, random_seed=0, env_backend="gymnasium", **shortened
    ) as trainer:
        trainer.run(workloads.SAC_WARM_UP_STEPS)
        return workloads.rate_of(trainer.run, workloads.SAC_STEPS)


MODELS = {
    "atari-update": lambda: linen.Sequential([models.NatureCNN(), linen.Dense(workloads.N_ACTIONS)]),
    "lm": lambda: models.TransformerLM(**workloads.LM, dropout=0),
    "mlp": lambda: models.MLP(workloads.MLP_WIDTHS),
}


def updates_per_second(workload, folder):
    work = workloads.SUPERVISED[workload]
    task = supervised.TrainTask(
        workloads.labeled_data(workload), learning_rate=workloads.LEARNING_RATE, batch_size=work["batch_size"]
    )
    with supervised.Loop(MODELS[workload], task, output_dir=folder, random_seed=0) as loop:
        loop.run(10)
        return workloads.rate_of(loop.run, work["n_steps"])


def measure(folder, workload, *way):
    if workload in workloads.SUPERVISED:
        return updates_per_second(workload, folder)
    if workload in workloads.SAC_ENVS:
        return sac_steps_per_second(workload, folder)
    with (dqn if workload in workloads.DQN else ppo)(workload, folder, *way) as trainer:
        trainer.run(2 * workloads.WARM_UP_STEPS)
        if workload == "predict":
            return workloads.calls_per_second(traxel.load_policy(folder))
        return workloads.rate_of(trainer.run, workloads.PPO_STEPS.get(workload) or workloads.DQN[workload]["n_steps"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*measure(scratch, *sys.argv[1:]))
