"""Asks Optuna what to try next, and what has mattered.

Optuna keeps nothing here. Each question is put to a new study in memory, which is told the trials' ranks: TPE goes by
order alone, and ranks let pruned and failed trials count too.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from traxel.errors import import_extra
from traxel.seeds import derive_seed
from traxel.studies.records import RUNNING, Trial, ranked
from traxel.studies.space import Dimension, Params, Space

_N_GUIDED_TRIES = 10
_MIN_TRIALS_FOR_IMPORTANCE = 4
_SHARE_OF_GOOD_TRIALS = 0.25


def propose(space: Space, trials: list[Trial], number: int, seed: int, is_high: bool) -> Params:
    """Returns settings that no trial has: on the same seeds, they would only repeat its runs."""
    with _told(space, trials, is_high) as (optuna, study, distributions):
        for n_tries in itertools.count():
            kind = optuna.samplers.TPESampler if n_tries < _N_GUIDED_TRIES else optuna.samplers.RandomSampler
            study.sampler = kind(seed=derive_seed(seed, "trial", number, n_tries))
            drawn = study.ask(distributions).params
            params = {dimension.name: dimension.rounded(drawn[dimension.name]) for dimension in space}
            if all(trial.params != params for trial in trials):
                break
    return params


def importances(space: Space, trials: list[Trial], is_high: bool) -> dict[str, float]:
    """PED-ANOVA's share of each setting in telling the best quarter of the trials from the rest, the largest first."""
    if len(trials) < _MIN_TRIALS_FOR_IMPORTANCE:
        return {}
    with _told(space, trials, is_high) as (optuna, study, _):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_SHARE_OF_GOOD_TRIALS)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in shares.items()}


@contextlib.contextmanager
def _told(space: Space, trials: list[Trial], is_high: bool) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """TPE steers clear of trials that are still running."""
    optuna = import_extra("optuna", "tune", "Tuning")
    distributions = {dimension.name: _distribution(optuna.distributions, dimension) for dimension in space}
    ranks = {trial.number: rank for rank, trial in enumerate(ranked(trials, is_high))}
    verbosity, states = optuna.logging.get_verbosity(), optuna.trial.TrialState
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="minimize")
        for trial in trials:
            rank = None if trial.state == RUNNING else ranks.get(trial.number, len(trials))
            state = states.RUNNING if rank is None else states.COMPLETE
            told = optuna.trial.create_trial(state=state, value=rank, params=trial.params, distributions=distributions)
            study.add_trial(told)
        yield optuna, study, distributions
    finally:
        optuna.logging.set_verbosity(verbosity)


def _distribution(kinds: Any, dimension: Dimension) -> Any:
    if dimension.kind is None:
        return kinds.CategoricalDistribution(range(len(dimension.choices)))
    kind = kinds.IntDistribution if dimension.is_whole else kinds.FloatDistribution
    return kind(*dimension.values, log=dimension.is_log)
