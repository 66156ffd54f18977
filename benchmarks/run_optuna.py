"""The study of tuning.py, by Optuna and Stable-Baselines3, with a process on each core. Needs peers.txt.

It prunes as Traxel does, so that the steps are equal. It logs nothing, and evaluates only where it needs a score.
"""

import io
import json
import math
import multiprocessing
import statistics

import optuna
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

STEPS, N_TRIALS, BATCH_SIZE, SEEDS, FRESH_SEEDS = 100_000, 30, 6, range(3), range(3, 8)


def suggest(trial):
    return {
        "learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        "gamma": trial.suggest_categorical("gamma", [0.9, 0.95, 0.99]),
        "gae_lambda": trial.suggest_float("gae_lambda", 0.8, 1),
    }


def train(settings, seed, saved, steps):
    """Returns the score, the saved model and the steps that this call took."""
    torch.set_num_threads(1)
    env = make_vec_env("Pendulum-v1", 4, seed=seed)
    if saved:
        model = PPO.load(io.BytesIO(saved), env, device="cpu")
    else:
        model = PPO("MlpPolicy", env, n_steps=1024, seed=seed, device="cpu", **settings)
    before, file = model.num_timesteps, io.BytesIO()
    model.learn(steps - before, reset_num_timesteps=False).save(file)
    score, _ = evaluate_policy(model, make_vec_env("Pendulum-v1", 10, seed=seed + 1000), 10)
    return score, file.getvalue(), model.num_timesteps - before


def run_batch(study, pool):
    trials = [study.ask() for _ in range(BATCH_SIZE)]
    saved, n_steps = {}, 0
    for share in (0.25, 0.5, 1):
        runs = [(trial, seed) for trial in trials for seed in SEEDS]
        jobs = [(suggest(trial), seed, saved.get((trial, seed)), int(share * STEPS)) for trial, seed in runs]
        results = dict(zip(runs, pool.starmap(train, jobs, chunksize=1), strict=True))
        saved = {run: result[1] for run, result in results.items()}
        n_steps += sum(result[2] for result in results.values())
        scores = {trial: statistics.mean(results[trial, seed][0] for seed in SEEDS) for trial in trials}
        trials.sort(key=scores.get, reverse=True)
        n_kept = math.ceil(len(trials) / 2) if share < 1 else len(trials)
        for trial in trials:
            trial.report(scores[trial], int(share * STEPS))
        for trial in trials[n_kept:]:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        del trials[n_kept:]
    for trial in trials:
        study.tell(trial, scores[trial])
    return n_steps


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    with multiprocessing.Pool() as pool:
        n_steps = sum(run_batch(study, pool) for _ in range(N_TRIALS // BATCH_SIZE))
        fresh = pool.starmap(train, [(study.best_params, seed, None, STEPS) for seed in FRESH_SEEDS], chunksize=1)
    score = statistics.mean(sorted(result[0] for result in fresh)[1:-1])
    print(json.dumps({"score": score, "steps": n_steps + sum(result[2] for result in fresh), **study.best_params}))
