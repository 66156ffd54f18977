"""Measures world models: their errors, what a policy gains by a copy of the torso, SimPLe, and cached decoding.

Finished runs are reused, so the same command goes on after an interruption. `decoding` needs an idle machine.
"""

import argparse
from pathlib import Path
from statistics import median

import jax
import numpy as np
import workloads
from common import describe_machine, print_table, run, traxel_command
from scoring import mean_return

import traxel
from traxel import models

ENV, SOLVED = "CartPole-v1", 475
MODEL_DATA_STEPS = 100_000
RETURN = "eval", "eval/raw_reward_mean/temperature_0.0"


def trained(config, folder, seed, *bindings):
    run(traxel_command(config, folder, f"random_seed={seed}", *bindings))
    return folder


def listed(values):
    return ", ".join(f"{value:,.4g}" for value in values)


def errors(root):
    rows = []
    for config in ("world_model_cartpole", "world_model_sine"):
        history = traxel.load_history(trained(config, root / config, 0))
        for horizon in (1, 10):
            own, still = (
                history.latest("srl_eval", f"{name}_error/context_10/horizon_{horizon}")[1]
                for name in ("pred", "no_change")
            )
            rows.append([f"`{config}`", horizon, f"{own:.3g}", f"{still:.3g}", f"{own / still:.3f}"])
    print_table(["Config", "Horizon", "Error", "No change", "Ratio"], rows)


def transfer(root):
    source = trained("world_model_cartpole", root / "world_model_cartpole", 0)
    rows = []
    for name, towers, n_before in [("world model", "both", MODEL_DATA_STEPS), ("random", "none", 0)]:
        bindings = f"PPO.init_policy_from_world_model_output_dir='{source}'", f"PPO.world_model_towers='{towers}'"
        runs = [
            trained("ppo_cartpole_from_world_model", root / towers / f"seed_{seed}", seed, *bindings)
            for seed in range(5)
        ]
        curves = np.array([traxel.load_history(folder).get(*RETURN) for folder in runs])
        firsts = [next((step for step, value in curve if value >= SOLVED), np.inf) for curve in curves]
        scores = [mean_return(traxel.load_policy(folder), ENV) for folder in runs]
        rows.append(
            [
                name,
                listed(scores),
                ", ".join(f"{n:,.0f}" for n in firsts),
                f"{median(firsts):,.0f}",
                f"{median(firsts) + n_before:,.0f}",
            ]
        )
    print_table(["Start", "Last policy", f"Steps to {SOLVED}", "Median", "With the model's data"], rows)


def simple(root):
    rows = []
    # PPO keeps the decays of its config's whole budget.
    for config, *bindings in [("simple_cartpole",), ("ppo_cartpole", "linear_decay.decay_steps=1e5")]:
        scores = []
        for seed in range(3):
            folder = trained(config, root / f"{config}_10k" / f"seed_{seed}", seed, "steps=10000", *bindings)
            scores.append(mean_return(traxel.load_policy(folder), ENV))
        rows.append([f"`{config}`", f"{np.mean(scores):.4g}", listed(scores)])
    print_table(["Config", "Mean", "Each seed"], rows)


def decoding(root, n_tokens=256):
    """Both ways are one compiled loop. Without a cache, each token takes a pass over the whole window."""
    model = models.TransformerLM(**workloads.LM | {"max_len": n_tokens})
    tokens = jax.random.randint(jax.random.key(0), (1, n_tokens), 0, model.vocab_size)
    variables = model.init(jax.random.key(0), tokens)

    def uncached(variables, tokens):
        return jax.lax.map(
            lambda at: model.apply(variables, tokens * (np.arange(n_tokens)[None] < at))[0, at], np.arange(n_tokens)
        )

    def cached(variables, tokens):
        def extend(cache, token):
            return model.apply(variables, token[None, None], cache, method="extend")[::-1]

        return jax.lax.scan(
            extend, model.apply(variables, 1, n_tokens, method="start"), jax.numpy.roll(tokens[0], 1).at[0].set(0)
        )[1][:, 0, 0]

    logits, seconds = [], []
    for function in map(jax.jit, (uncached, cached)):
        logits.append(np.asarray(function(variables, tokens)))
        rates = [
            workloads.rate_of(lambda n, decode=function: decode(variables, tokens).block_until_ready(), 1)[0]
            for _ in range(5)
        ]
        seconds.append(1 / median(rates))
    row = [
        *(f"{1000 * each:.1f} ms" for each in seconds),
        f"{seconds[0] / seconds[1]:.1f}x",
        f"{abs(logits[0] - logits[1]).max():.1e}",
    ]
    print_table(["Uncached", "Cached", "Speed-up", "Largest difference of logits"], [row])


def main():
    parts = {part.__name__: part for part in (errors, transfer, simple, decoding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/world_models"))
    flags = parser.parse_args()
    print(describe_machine())
    for name in flags.parts:
        parts[name](flags.output_dir)


if __name__ == "__main__":
    main()
