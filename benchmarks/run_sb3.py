"""Times Stable-Baselines3's PPO, with no logging, checkpoints or evaluation. Runs in the peers' environment."""

import json
import sys
import time

import torch
import workloads
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env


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
    ).learn(workloads.QUICK_START_STEPS)


def throughput():
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", workloads.N_ENVS, seed=0),
        n_steps=workloads.N_STEPS,
        batch_size=workloads.ROLLOUT // workloads.N_MINIBATCHES,
        n_epochs=workloads.N_PASSES,
        learning_rate=workloads.LEARNING_RATE,
        seed=0,
        device="cpu",
    ).learn(workloads.ROLLOUT)
    start = time.perf_counter()
    model.learn(workloads.HOST_STEPS, reset_num_timesteps=False)
    rate = workloads.HOST_STEPS / (time.perf_counter() - start)
    call = workloads.microseconds_per_call(lambda observation: model.predict(observation, deterministic=True))
    print(json.dumps({"steps_per_second": rate, "microseconds_per_call": call}))


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    quick_start() if sys.argv[1] == "quick-start" else throughput()
