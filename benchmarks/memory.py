"""Scores PPO's memory on two tasks that need one. All but `cartpole` leave every other setting at its default.

python benchmarks/memory.py [--tasks cartpole cartpole-defaults cue] [--memories gru lstm none] [--n_seeds 5]
"""

import argparse
import functools
import tempfile

import common
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from scoring import FIRST_EPISODE_SEED, N_EPISODES

import traxel
from traxel import rl
from traxel.rl.envs.jax.classic_control import CartPole
from traxel.trainer import linear_decay

N_STEPS = 100_000


class CartPoleWithoutVelocities(CartPole):
    observation_space = spaces.Box(-CartPole.observation_space.high[::2], CartPole.observation_space.high[::2])

    def reset(self, key):
        state, observation = super().reset(key)
        return state, observation[::2]

    def step(self, state, action, key):
        result = super().step(state, action, key)
        return result._replace(observation=result.observation[::2])


class Cue(rl.CompiledEnv):
    """Shows one of four cues, then blanks, and 20 steps later asks which it was. The return is 1 if that is right."""

    N_CUES, DELAY = 4, 20
    BLANK, QUESTION = N_CUES, N_CUES + 1
    observation_space = spaces.Discrete(N_CUES + 2)
    action_space = spaces.Discrete(N_CUES)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, self.N_CUES)
        return (cue, jnp.int32(0)), cue

    def step(self, state, action, key):
        cue, time = state
        is_answer = time == self.DELAY
        observation = jnp.where(time + 1 == self.DELAY, self.QUESTION, self.BLANK)
        return rl.EnvStep((cue, time + 1), observation, is_answer & (action == cue), is_answer)


# Chosen on seeds 100 to 104. With the RL Zoo's gamma of 0.98 and epochs of 256, one seed in five ends near 240.
CARTPOLE_SETTINGS = {
    "n_envs": 16,
    "n_interactions_per_epoch": 512,
    "batch_size": 256,
    "gamma": 0.995,
    "lambda_": 0.9,
    "learning_rate": linear_decay(2e-3, N_STEPS),
    "normalize_observations": True,
    "normalize_rewards": True,
}
TASKS = {
    "cartpole": (CartPoleWithoutVelocities, CARTPOLE_SETTINGS),
    "cartpole-defaults": (CartPoleWithoutVelocities, {}),
    "cue": (Cue, {}),
}


def scores(env, seeds, **settings):
    """Returns each seed's mean return, with its final weights, acting greedily."""
    with tempfile.TemporaryDirectory() as folder:
        make = functools.partial(rl.PPO, env, n_eval_episodes=0, **settings)
        (runs,) = traxel.train_group(make, folder, N_STEPS, n_seeds=len(seeds), random_seed=seeds[0]).values()
        policies = map(traxel.load_policy, runs)
        return [policy.evaluate(env, n_episodes=N_EPISODES, seed=FIRST_EPISODE_SEED).mean for policy in policies]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--memories", nargs="+", choices=["gru", "lstm", "none"], default=["gru", "lstm", "none"])
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--n_seeds", type=int, default=5)
    flags = parser.parse_args()
    common.print_table(["Task", "Memory", "Mean return", "Each seed"], [])
    for task in flags.tasks:
        (env, settings), seeds = TASKS[task], range(flags.first_seed, flags.first_seed + flags.n_seeds)
        for memory in flags.memories:
            each = scores(env, seeds, memory=None if memory == "none" else memory, **settings)
            print(f"| {task} | {memory} | {np.mean(each):.4g} | {', '.join(f'{x:.4g}' for x in each)} |", flush=True)
