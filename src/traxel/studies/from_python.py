"""`tune`: `traxel tune` for plain Python."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from traxel.errors import UsageError
from traxel.groups.from_python import MadeRuns, as_axis
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.studies.opening import StudySettings
from traxel.studies.space import Dimension, read_range
from traxel.studies.tuning import Tuning
from traxel.trainer import Trainer
from traxel.trainer.settings import Budget

_LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"


def tune(
    make_trainer: Callable[..., Trainer],
    output_dir: PathLike,
    steps: int | None = None,
    n_epochs: int | None = None,
    *,
    search: Mapping[str, Any],
    n_trials: int | None = None,
    n_seeds: int | None = None,
    n_final_seeds: int | None = None,
    prune: bool | None = None,
    highest: str | None = None,
    lowest: str | None = None,
    random_seed: int | None = None,
) -> dict[str, Any]:
    """Searches for the best settings with Optuna, and scores them on fresh seeds. The same call resumes.

    It returns what `best.json` holds, such as `settings` and `fresh_score`. An argument that is None takes the value
    of the study in the folder, if there is one.

    Args:
      make_trainer: A function that makes a trainer. It gets `output_dir`, `random_seed` and the searched settings by
        keyword.
      output_dir: The study's folder.
      steps: Each run's total of steps.
      n_epochs: Each run's total of epochs. With both totals, the first to be reached ends a run.
      search: For each setting, a list of choices, or a range: "log(1e-5, 1e-2)", "uniform(0, 1)", "int(1, 8)" or
        "log_int(8, 512)".
      n_trials: How many settings to try, in all. By default 30, or every combination if there are fewer.
      n_seeds: How many seeds score each trial; 3 by default.
      n_final_seeds: How many fresh seeds score the best settings; 5 by default.
      prune: Whether the worse half of the trials stops at a quarter of the budget, and again at half, as by default.
      highest: The metric that scores a trial, if it is best when high. By default it is the evaluation's return or
        loss.
      lowest: The same for one that is best when low.
      random_seed: The first seed, which also seeds the search. By default one is drawn.

    Raises:
      RunError: If every trial has failed.
    """
    folder = checks.path_or_url("output_dir", output_dir)
    if not (isinstance(search, Mapping) and search):
        raise UsageError(f"search must be a dict, such as {{'learning_rate': 'log(1e-5, 1e-2)'}}, but is {search!r}.")
    space = [_dimension(name, values) for name, values in search.items()]
    settings = StudySettings(n_trials, n_seeds, n_final_seeds, prune, highest, lowest, random_seed)
    maker = MadeRuns(make_trainer, Budget(steps, n_epochs), folder, "tune")
    with _keeping_programs():
        return Tuning(maker, folder, space, settings, {}).run()


def _dimension(name: str, values: Any) -> Dimension:
    if isinstance(values, tuple) and len(values) == 2 and all(isinstance(end, int | float) for end in values):
        raise UsageError(
            f"search[{name!r}] is {values}, which could be a range or two choices. Write 'uniform{values}', "
            f"'log{values}' or {list(values)}."
        )
    kind, values = read_range(f"search[{name!r}]", values) if isinstance(values, str) else (None, values)
    return Dimension(kind, as_axis("search", name, values))


@contextlib.contextmanager
def _keeping_programs() -> Iterator[None]:
    """Each run has small programs of its own, which only JAX's cache on disk saves it from compiling again."""
    if jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="traxel-") as cache, contextlib.ExitStack() as cleanup:
        cleanup.callback(compilation_cache.reset_cache)
        for name, value in {"jax_compilation_cache_dir": cache, _LEAST_SECONDS: 0}.items():
            cleanup.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        yield
