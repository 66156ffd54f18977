"""`train_rl`: what `traxel train-rl` runs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from traxel.errors import UsageError
from traxel.rl.algorithms.ppo.trainer import PPO
from traxel.rl.replay.settings import DatasetLike
from traxel.rl.trainer import PolicyBasedTrainer
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.settings.constructors import check_takes, keywords_of
from traxel.settings.documentation import documented
from traxel.trainer.callbacks.monitor import Monitor
from traxel.trainer.trackers.tracker import Tracker


@documented(PolicyBasedTrainer)
def train_rl(
    output_dir: PathLike | None,
    env_name: Any = None,
    trainer_class: Callable[..., PolicyBasedTrainer] = PPO,
    steps: int | None = None,
    n_epochs: int | None = None,
    random_seed: int | None = None,
    env_backend: str = "auto",
    dataset: PathLike | DatasetLike | None = None,
    monitor: Monitor | None = None,
    trackers: Tracker | Sequence[Tracker] | None = None,
) -> PolicyBasedTrainer:
    """Trains an RL trainer up to a total of steps, as `traxel train-rl` does. Returns the closed trainer.

    Args:
      output_dir: The run's folder. If it holds a checkpoint, the run resumes.
      env_name (str | Callable | Env | None): A Gymnasium id, or anything else that a trainer takes as `train_env`.
      trainer_class (type | Callable): The trainer, with its other settings bound by gin or `functools.partial`.
      steps: The total of environment steps, rounded up to whole epochs. This or `n_epochs` is needed.
      n_epochs: The total of epochs. With both totals, the first to be reached ends the run.
    """
    if env_name is None and dataset is None:
        raise UsageError("train_rl needs an environment. In gin: train_rl.env_name = 'CartPole-v1'.")
    if steps is None and n_epochs is None:
        raise UsageError("train_rl needs a budget, as steps or n_epochs. In gin: train_rl.steps = 100_000.")
    if not callable(trainer_class) or (
        isinstance(trainer_class, type) and not issubclass(trainer_class, PolicyBasedTrainer)
    ):
        raise UsageError(f"trainer_class must be a trainer's class, but is {trainer_class!r}. In gin: @PPO.")
    if inspect.isabstract(trainer_class):
        raise UsageError(
            f"trainer_class is {trainer_class.__name__}, which has no `solve`. Give a subclass, such as PPO."
        )
    for name, budget in {"steps": steps, "n_epochs": n_epochs}.items():
        checks.optional(checks.check_natural)(name, budget)
    options: dict[str, Any] = {
        "output_dir": output_dir,
        "random_seed": random_seed,
        "env_backend": env_backend,
        "monitor": monitor,
    }
    kind, bound = getattr(trainer_class, "func", trainer_class), getattr(trainer_class, "keywords", {})  # Of a partial.
    takes_dataset = isinstance(kind, type) and "dataset" in keywords_of(kind)
    if dataset is not None and isinstance(kind, type) and not takes_dataset:
        raise UsageError(f"dataset cannot train {kind.__name__}. Set trainer_class to an off-policy one, such as AWR.")
    if dataset is not None or (takes_dataset and kind is trainer_class):
        options["dataset"] = dataset
    if trackers is not None:
        options["trackers"] = trackers
    if isinstance(kind, type):
        check_takes("train_rl", kind, options)
        own = {name: each.default for name, each in keywords_of(kind).items() if each.default is not each.empty}
        bound = {name: own[name] for name in ("random_seed", "env_backend", "dataset") if name in own} | bound
    # What a partial has bound, or a subclass has as its default, wins over a default of this function.
    options |= {name: bound[name] for name in options if name in bound and options[name] in (None, "auto")}
    trainer = trainer_class(env_name, **options)
    (options["monitor"] or Monitor()).train(trainer, steps, n_epochs)
    return trainer
