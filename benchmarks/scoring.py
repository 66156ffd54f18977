"""Scores what `load_policy` or `load_model` gives back. Policies play Gymnasium's environments, never the JAX ports."""

import lzma

import gymnasium
import numpy as np

import traxel
from traxel.supervised import bits_per_token, digits, fashion_mnist, reversed_strings, text_files

BOOK = "/usr/share/dictd/devil.dict.dz"
N_EPISODES = 100
FIRST_EPISODE_SEED = 10_000


def mean_return(policy, env_name):
    if env_name not in gymnasium.registry:  # One of gymnax's.
        return policy.evaluate(n_episodes=N_EPISODES, seed=FIRST_EPISODE_SEED).mean
    envs = [gymnasium.make(env_name) for _ in range(N_EPISODES)]
    observations = np.array([env.reset(seed=FIRST_EPISODE_SEED + index)[0] for index, env in enumerate(envs)])
    playing, total = dict(enumerate(envs)), 0.0
    while playing:
        actions = policy(observations)
        for index, env in list(playing.items()):
            observations[index], reward, terminated, truncated, _ = env.step(actions[index])
            total += float(reward)
            if terminated or truncated:
                playing.pop(index).close()
    return total / N_EPISODES


def random_return(folder):
    """That of uniform actions, in the environment of a run."""
    policy = traxel.load_policy(folder, temperature=1.0, seed=0)
    env_name, actions = policy.settings["env_name"], policy.action_space
    if isinstance(actions, gymnasium.spaces.Box):
        actions.seed(0)
        return mean_return(lambda observations: [actions.sample() for _ in observations], env_name)
    return mean_return(policy.with_weights({name: 0 * array for name, array in policy.weights.items()}), env_name)


def held_out_accuracy(model, inputs):
    images, labels = inputs.eval_data
    return np.mean(np.concatenate([model(part).argmax(axis=1) for part in np.array_split(images, 20)]) == labels)


def bits_per_byte(model):
    windows, _, is_real = held_out = text_files(BOOK, length=64).eval_data
    text = bytes(windows[is_real])
    print(f"xz -9 takes {8 * len(lzma.compress(text, preset=9)) / len(text):.3f} bits for each of {len(text):,} bytes.")
    return model.evaluate(held_out, [bits_per_token])["bits_per_token"]


def share_reversed(model):
    pairs = reversed_strings().eval_data.source
    answers = [pairs.reference(number) for number in range(len(pairs))]
    outputs = model.sample([answer[::-1] for answer in answers])
    return float(np.mean([output == answer for output, answer in zip(outputs, answers, strict=True)]))


def score(config, folder):
    if env_name := traxel.inspect_run(folder)["settings"].get("env_name"):
        return mean_return(traxel.load_policy(folder), env_name)
    model = traxel.load_model(folder)
    if config.endswith("reverse"):
        return share_reversed(model)
    if config.endswith("text"):
        return bits_per_byte(model)
    return float(held_out_accuracy(model, digits() if config.endswith("digits") else fashion_mnist()))
