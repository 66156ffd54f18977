"""Times Stable-Baselines3, its contrib or SBX, with no logging, checkpoints or evaluation. Needs peers.txt."""

import functools
import importlib
import sys

import torch
import workloads
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack


class FirstStep(BaseCallback):
    def _on_step(self):
        if self.n_calls == 1:
            print("step 1", flush=True)
        return True


def quick_start():
    """The RL Zoo's CartPole settings. The caller times the whole process."""
    PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=0),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda share_left: 1e-3 * share_left,
        clip_range=lambda share_left: 0.2 * share_left,
        seed=0,
        device="cpu",
    ).learn(workloads.QUICK_START_STEPS, FirstStep())


def ppo(workload, library, in_subprocesses):
    if workload == "ppo-recurrent":
        sizes = {"lstm_hidden_size": workloads.MEMORY_SIZE, "net_arch": {"pi": [64, 64], "vf": [64, 64]}}
        make = functools.partial(importlib.import_module(library).RecurrentPPO, "MlpLstmPolicy", policy_kwargs=sizes)
    else:
        policy = "CnnPolicy" if workload == "ppo-pong" else "MlpPolicy"
        make = functools.partial(importlib.import_module(library).PPO, policy)
    spread = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if in_subprocesses else {}
    if workload == "ppo-pong":
        env = VecFrameStack(make_atari_env(f"ale_py:{workloads.PONG}", workloads.N_ENVS, seed=0, **spread), 4)
    else:
        env = make_vec_env(workloads.PPO_ENVS.get(workload, "CartPole-v1"), workloads.N_ENVS, seed=0, **spread)
    return make(
        env,
        n_steps=workloads.N_STEPS,
        batch_size=workloads.ROLLOUT // workloads.N_MINIBATCHES,
        n_epochs=workloads.N_PASSES,
        learning_rate=workloads.LEARNING_RATE,
        seed=0,
        device="cpu",
    )


def dqn(workload, library):
    if workload == "dqn-pong":
        policy, env = "CnnPolicy", VecFrameStack(make_atari_env(f"ale_py:{workloads.PONG}", seed=0), 4)
    else:
        policy, env = "MlpPolicy", make_vec_env("CartPole-v1", seed=0)
    return importlib.import_module(library).DQN(
        policy,
        env,
        policy_kwargs={} if workload == "dqn-pong" else {"net_arch": [64, 64]},
        batch_size=workloads.DQN[workload]["batch_size"],
        train_freq=workloads.DQN[workload]["steps_per_update"],
        gradient_steps=1,
        learning_rate=workloads.LEARNING_RATE,
        buffer_size=workloads.DQN[workload]["capacity"],
        learning_starts=workloads.WARM_UP_STEPS,
        target_update_interval=workloads.TARGET_SYNC_STEPS,
        exploration_initial_eps=workloads.EXPLORATION_RATE,
        exploration_final_eps=workloads.EXPLORATION_RATE,
        seed=0,
        device="cpu",
    )


def sac_steps_per_second(workload, library):
    model = importlib.import_module(library).SAC(
        "MlpPolicy", make_vec_env(workloads.SAC_ENVS[workload], seed=0), seed=0, device="cpu"
    )
    model.learn(workloads.SAC_WARM_UP_STEPS)
    return workloads.rate_of(lambda n: model.learn(n, reset_num_timesteps=False), workloads.SAC_STEPS)


def measure(workload, library, in_subprocesses):
    if workload in workloads.SAC_ENVS:
        return sac_steps_per_second(workload, library)
    model = (dqn(workload, library) if workload in workloads.DQN else ppo(workload, library, in_subprocesses)).learn(
        2 * workloads.WARM_UP_STEPS
    )
    if workload == "predict":
        return workloads.calls_per_second(lambda observation: model.predict(observation, deterministic=True))
    n_steps = workloads.PPO_STEPS.get(workload) or workloads.DQN[workload]["n_steps"]
    return workloads.rate_of(lambda n: model.learn(n, reset_num_timesteps=False), n_steps)


if __name__ == "__main__":
    workload, library, n_threads, *in_subprocesses = sys.argv[1:]
    torch.set_num_threads(int(n_threads))
    quick_start() if workload == "quick-start" else print(*measure(workload, library, in_subprocesses))
