"""The work that every library is timed on. Each uses separate 64x64 tanh networks for policy and value."""

import time

import numpy as np

N_ENVS = 16
N_STEPS = 128
ROLLOUT = N_ENVS * N_STEPS
N_PASSES = 4
N_MINIBATCHES = 4
LEARNING_RATE = 3e-4

COMPILED_STEPS = 500 * ROLLOUT
HOST_STEPS = 60 * ROLLOUT

QUICK_START_STEPS = 99_840


def microseconds_per_call(predict):
    """Times greedy actions for CartPole observations, one at a time."""
    observations = np.random.default_rng(0).normal(0, 0.1, (20_000, 4)).astype(np.float32)
    predict(observations[0])
    start = time.perf_counter()
    for observation in observations:
        predict(observation)
    return 1e6 * (time.perf_counter() - start) / len(observations)
