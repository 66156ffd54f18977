"""The rate that a workload would have if nothing took time but its environments and its matrix products."""

import functools
import itertools
import os
import time

import gymnasium
import jax
import workloads
from ale_py.vector_env import AtariVectorEnv

# A network is its layers' multiplications for one example.
NATURE_CNN = [20 * 20 * 8 * 8 * 4 * 32, 9 * 9 * 4 * 4 * 32 * 64, 7 * 7 * 3 * 3 * 64 * 64, 3136 * 512, 512 * 6]
SIZES = {"CartPole-v1": (4, 2), "Hopper-v5": (11, 3), "Pendulum-v1": (3, 1)}  # Of an observation and of the outputs.


def mlp(*widths):
    return [n_in * n_out for n_in, n_out in itertools.pairwise(widths)]


def trained(network):
    """Forward, and backward to the weights and to every layer's input but the first's."""
    return 3 * sum(network) - network[0]


def of_ppo(env_id, n_passes=workloads.N_PASSES):
    n_inputs, n_outputs = SIZES.get(env_id, (0, 0))
    towers = [mlp(n_inputs, 64, 64, n) for n in (n_outputs, 1)] if n_inputs else [NATURE_CNN]
    return sum(sum(tower) + n_passes * trained(tower) for tower in towers)


def of_dqn(workload):
    work = workloads.DQN[workload]
    network = NATURE_CNN if workload == "dqn-pong" else mlp(4, 64, 64, 2)
    return sum(network) + work["batch_size"] / work["steps_per_update"] * (sum(network) + trained(network))


def of_sac(env_id):
    """Each critic gives a target, is trained, and passes a gradient on to the actor."""
    n_inputs, n_actions = SIZES[env_id]
    actor, critic = mlp(n_inputs, 256, 256, 2 * n_actions), mlp(n_inputs + n_actions, 256, 256, 1)
    return sum(actor) + 256 * (sum(actor) + trained(actor) + 2 * (3 * sum(critic) + trained(critic)))


def of_lm(vocab_size, d_model, d_ff, n_layers, n_heads, max_len):
    return 3 * max_len * d_model * (n_layers * (4 * d_model + 2 * d_ff + 2 * max_len) + vocab_size)


def least_seconds(work):
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def multiplications_per_second():
    matrix = jax.numpy.ones((2048, 2048))
    return 2048**3 / least_seconds(lambda: (matrix @ matrix).block_until_ready())


@functools.cache
def seconds_of_a_step(env_id, n_steps=2000):
    """With random actions. Pong's is four frames and their resizing."""
    is_pong = env_id == workloads.PONG
    env = AtariVectorEnv("pong", 1, num_threads=1) if is_pong else gymnasium.make(env_id, disable_env_checker=True)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(n_steps)]

    def play():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if not is_pong and (terminated or truncated):
                env.reset()

    return least_seconds(play) / n_steps


def limit_of(workload):
    """Returns steps or updates a second, or None. Environments get as many cores as Traxel gives them."""
    env_id = (workloads.PPO_ENVS | workloads.SAC_ENVS | {"dqn-pong": workloads.PONG}).get(workload, "CartPole-v1")
    if workload in workloads.SUPERVISED:
        networks = {"mlp": trained(mlp(784, *workloads.MLP_WIDTHS)), "atari-update": trained(NATURE_CNN)}
        each = networks.get(workload) or of_lm(**workloads.LM)
        return multiplications_per_second() / (workloads.SUPERVISED[workload]["batch_size"] * each)
    if workload in ("predict", "ppo-recurrent"):
        return None
    if workload in workloads.DQN:
        n_multiplications = of_dqn(workload)
    else:
        n_multiplications = of_sac(env_id) if workload in workloads.SAC_ENVS else of_ppo(env_id)
    n_cores = os.cpu_count() if workload in workloads.PPO_ENVS else 1
    stepping = 0 if workload.endswith("compiled") else seconds_of_a_step(env_id) / n_cores
    return 1 / (stepping + n_multiplications / multiplications_per_second())


def seconds_of_the_quick_start():
    return workloads.QUICK_START_STEPS * of_ppo("CartPole-v1", n_passes=20) / multiplications_per_second()
