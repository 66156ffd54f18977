"""`train_group`: `--n_seeds` and `--sweep` for plain Python."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from traxel.errors import UsageError
from traxel.groups.grid import Choice, Point
from traxel.groups.members import FOLDERS_OF_EACH_RUN, Member
from traxel.groups.training import GroupTraining
from traxel.results.groups import read_group
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.trainer import Trainer
from traxel.trainer.settings import Budget

SET_FOR_EACH_RUN = ("output_dir", "random_seed")


def train_group(
    make_trainer: Callable[..., Trainer],
    output_dir: PathLike,
    steps: int | None = None,
    n_epochs: int | None = None,
    *,
    n_seeds: int = 1,
    sweep: Mapping[str, Any] | None = None,
    random_seed: int | None = None,
) -> dict[str, list[Path]]:
    """Trains several seeds at each point of a grid, and returns each point's run folders. The same call resumes.

    Args:
      make_trainer: A function that makes a trainer. It gets `output_dir`, `random_seed` and the swept settings by
        keyword.
      output_dir: The group's folder.
      steps: Each run's total of steps.
      n_epochs: Each run's total of epochs. With both totals, the first to be reached ends a run.
      n_seeds: How many seeds each point gets.
      sweep: For each setting, a list of its values: numbers, strings, None, or lists or tuples of those.
      random_seed: The first seed. None takes the folder's own, or draws one for a new group.

    Raises:
      RunError: If some runs diverged or were refused. The others have then ended.
    """
    folder = checks.path_or_url("output_dir", output_dir)
    if not isinstance(sweep, Mapping | None):
        raise UsageError(f"sweep must be a dict, such as {{'gamma': [0.98, 0.99]}}, but is {sweep!r}.")
    maker = MadeRuns(make_trainer, Budget(steps, n_epochs), folder, "train_group")
    first_seed = checks.optional(checks.check_natural)("random_seed", random_seed)
    axes = [as_axis("sweep", name, values) for name, values in (sweep or {}).items()]
    sweeps = [f"{axis[0].name}={[choice.value for choice in axis]}" for axis in axes]
    n_seeds = checks.check_count("n_seeds", n_seeds)
    training = GroupTraining(maker, folder, read_group(folder), first_seed, n_seeds, axes, sweeps)
    training.run()
    return {point: [folder / name for name in names] for point, names in training.group.members.items()}


class MadeRuns:
    """Opens runs by the user's function. `caller` is the function that was given it, for messages."""

    seeds_share_a_trace = False

    def __init__(self, make_trainer: Callable[..., Trainer], budget: Budget, folder: Path, caller: str) -> None:
        self._make_trainer, self._budget, self._folder = checks.function("make_trainer", make_trainer), budget, folder
        self._bound = getattr(make_trainer, "keywords", {})  # What a partial has bound.
        for name in SET_FOR_EACH_RUN:
            if self._bound.get(name) is not None:
                raise UsageError(f"make_trainer's {name} would be ignored. Give it to {caller} instead.")

    def make(self, name: str, point: Point, seed: int) -> Member:
        settings = {choice.key: choice.value for choice in point}
        given = self._bound | settings
        settings |= {key: f"{given[key]}/{name}" for key in FOLDERS_OF_EACH_RUN if given.get(key)}
        if "callbacks" in self._bound:
            settings["callbacks"] = copy.deepcopy(self._bound["callbacks"])  # Each serves one trainer.
        trainer = self._make_trainer(output_dir=self._folder / name, random_seed=seed, **settings)
        if not isinstance(trainer, Trainer):
            raise UsageError(f"make_trainer must return a trainer, such as rl.PPO(...), but returned {trainer!r}.")
        if (trainer.output_dir, trainer.random_seed) != (self._folder / name, seed):
            with trainer:
                raise UsageError("make_trainer must pass output_dir and random_seed on to the trainer, unchanged.")
        return Member(trainer, self._budget)


def as_axis(argument: str, name: str, values: Any) -> list[Choice]:
    if checks.text(f"A name in {argument}", name) in SET_FOR_EACH_RUN:
        raise UsageError(f"{name} cannot be swept: each run gets its own. Set n_seeds for more seeds.")
    listed = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(listed, list | tuple | range) or not listed:
        raise UsageError(f"{argument}[{name!r}] must be a list of values, such as [0.98, 0.99], but is {values!r}.")
    return [Choice(name, name, _plain(f"{argument}[{name!r}]", value)) for value in listed]


def _plain(name: str, value: Any) -> Any:
    """A value names its folder, so it must read the same in every process."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(_plain(name, part) for part in value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise UsageError(
        f"{name} holds a {type(value).__name__}, which cannot name a folder. "
        "Sweep numbers or strings, and build it from them in make_trainer."
    )
