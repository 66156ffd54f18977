"""The work that every library is timed on, and how. Each runner takes a workload's name and prints `rate_of`."""

import time

import numpy as np

# PPO on CartPole or Hopper, with separate 64x64 tanh networks for policy and value; on Pong, with one Nature CNN.
N_ENVS = 16
N_STEPS = 128
ROLLOUT = N_ENVS * N_STEPS
N_PASSES = 4
N_MINIBATCHES = 4
LEARNING_RATE = 3e-4
PPO_STEPS = {
    "ppo-compiled": 500 * ROLLOUT,
    "ppo-host": 60 * ROLLOUT,
    "ppo-hopper": 25 * ROLLOUT,
    "ppo-recurrent": 10 * ROLLOUT,
    "ppo-pong": 2 * ROLLOUT,
}
# In ppo-recurrent, policy and value each have an LSTM too.
MEMORY_SIZE = 64
QUICK_START_STEPS = 99_840

# DQN, with a 64x64 ReLU network on CartPole and the Nature CNN on Pong. Timing starts once learning has.
DQN = {
    "dqn-compiled": {"n_envs": 10, "batch_size": 128, "steps_per_update": 10, "capacity": 10_000, "n_steps": 300_000},
    "dqn-host": {"n_envs": 1, "batch_size": 128, "steps_per_update": 10, "capacity": 10_000, "n_steps": 20_000},
    "dqn-pong": {"n_envs": 1, "batch_size": 32, "steps_per_update": 4, "capacity": 100_000, "n_steps": 600},
}
PONG = "PongNoFrameskip-v4"
PPO_ENVS = {"ppo-hopper": "Hopper-v5", "ppo-pong": PONG}
WARM_UP_STEPS = 200
TARGET_SYNC_STEPS = 500
EXPLORATION_RATE = 0.1

# SAC at Stable-Baselines3's defaults: 256x256 networks, and an update of 256 for each step.
SAC_ENVS = {"sac-host": "Pendulum-v1", "sac-hopper": "Hopper-v5"}
SAC_STEPS = 600
SAC_WARM_UP_STEPS = 200

# Supervised updates with Adam, on shuffled batches of random data.
SUPERVISED = {
    "mlp": {"batch_size": 128, "n_steps": 5000},
    "lm": {"batch_size": 16, "n_steps": 100},
    "atari-update": {"batch_size": 32, "n_steps": 200},
}
N_ACTIONS = 6
MLP_WIDTHS = (128, 64, 10)
LM = {"vocab_size": 256, "d_model": 128, "d_ff": 512, "n_layers": 2, "n_heads": 4, "max_len": 128}


def labeled_data(workload):
    rng = np.random.default_rng(0)
    if workload == "mlp":
        return rng.random((60_000, 784), np.float32), rng.integers(10, size=60_000)
    if workload == "atari-update":
        return rng.integers(256, size=(2048, 4, 84, 84), dtype=np.uint8), rng.integers(N_ACTIONS, size=2048)
    tokens = rng.integers(LM["vocab_size"], size=(4096, LM["max_len"]))
    return tokens, tokens


def rate_of(work, n):
    """Returns the rate, and when the timing began. All before that is start-up."""
    ready_at, start = time.time(), time.perf_counter()
    work(n)
    return n / (time.perf_counter() - start), ready_at


def calls_per_second(predict):
    """Times greedy actions for CartPole observations, one at a time."""
    observations = np.random.default_rng(0).normal(0, 0.1, (20_000, 4)).astype(np.float32)
    predict(observations[0])
    return rate_of(lambda n: [predict(observation) for observation in observations], len(observations))
