"""Times `ppo_playground` beside Playground's own trainer, Brax's PPO, on equal work. Each is a whole process."""

import argparse
import functools
import sys
import tempfile
from statistics import median

from common import describe_machine, print_table, traxel_command, whole_process

import traxel

STEPS = 245 * 8192


def train_with_brax(seed):
    """It evaluates once, at the end, and saves nothing."""
    import jax
    from brax.training.agents.ppo import networks, train
    from mujoco_playground import registry, wrapper

    # Brax still calls this, which JAX has dropped. For one device it only adds an axis.
    jax.device_put_replicated = lambda tree, devices: jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[None], tree)
    sizes = dict.fromkeys(("policy_hidden_layer_sizes", "value_hidden_layer_sizes"), (64, 64))
    *_, metrics = train.train(
        registry.load("CartpoleBalance", config_overrides={"impl": "jax"}),
        wrap_env_fn=wrapper.wrap_for_brax_training,
        network_factory=functools.partial(networks.make_ppo_networks, activation=jax.nn.tanh, **sizes),
        **{"num_timesteps": STEPS, "episode_length": 1000, "num_envs": 256, "unroll_length": 32},
        **{"batch_size": 32, "num_minibatches": 8, "num_updates_per_batch": 4, "learning_rate": 1e-3},
        **{"discounting": 0.99, "normalize_observations": True, "num_evals": 1, "num_eval_envs": 10, "seed": seed},
    )
    print(float(metrics["eval/episode_reward"]))


def measure(library, seed):
    with tempfile.TemporaryDirectory() as folder:
        if library == "Brax":
            process = whole_process([sys.executable, __file__, f"--brax_seed={seed}"])
            return process.seconds, process.megabytes, float(process.output.split()[-1])
        bindings = f"random_seed={seed}", "PPO.eval_temperatures=(1.0,)"  # Brax samples its actions in evaluation.
        command = traxel_command("ppo_playground", f"{folder}/run", *bindings)
        process = whole_process(command, JAX_COMPILATION_CACHE_DIR=f"{folder}/cache")
        _, score = traxel.load_history(f"{folder}/run").latest("eval", "eval/raw_reward_mean/temperature_1.0")
        return process.seconds, process.megabytes, score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n_seeds", type=int, default=3)
    parser.add_argument("--brax_seed", type=int, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.brax_seed is not None:
        train_with_brax(flags.brax_seed)
        return
    rounds = [{library: measure(library, seed) for library in ("Traxel", "Brax")} for seed in range(flags.n_seeds)]
    rows = []
    for library in rounds[0]:
        seconds, megabytes, scores = zip(*(each[library] for each in rounds), strict=True)
        time = f"{median(seconds):.0f} s ({min(seconds):.0f} to {max(seconds):.0f})"
        rows.append([library, time, f"{max(megabytes):,.0f} MB", ", ".join(f"{score:.0f}" for score in scores)])
    print(describe_machine())
    print_table(["Trainer", "Whole process", "Peak memory", "Each seed's return"], rows)


if __name__ == "__main__":
    main()
