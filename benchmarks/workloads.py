"""The work that every library is timed on. Each uses separate 64x64 tanh networks for policy and value."""

N_ENVS = 16
N_STEPS = 128
ROLLOUT = N_ENVS * N_STEPS
N_PASSES = 4
N_MINIBATCHES = 4
LEARNING_RATE = 3e-4

COMPILED_STEPS = 500 * ROLLOUT
HOST_STEPS = 60 * ROLLOUT

QUICK_START_STEPS = 99_840
