"""The start in imagination: a trainer's own algorithm, run inside a world model before any real step."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from traxel.errors import RunError, UsageError
from traxel.models.model import Tree
from traxel.rl.collectors.collector import Collector
from traxel.rl.collectors.simulated import SimulatedCollector
from traxel.rl.envs.simulated import CUT, DISAGREEMENT, READING
from traxel.rl.experience.experience import Experience
from traxel.rl.phases.given_model import COMPONENT, GivenModel
from traxel.rl.phases.phase import Phase
from traxel.rl.phases.settings import ImaginationSettings
from traxel.rl.replay.store import ReplayStore
from traxel.rl.tracking import reports, tallies
from traxel.rl.tracking.metrics import AVG_LENGTH, AVG_RETURN, N_TRAJECTORIES
from traxel.seeds import derive_seed
from traxel.trainer.named_arrays import NamedArrays, from_named, mismatches, under
from traxel.trainer.running.stepping import Pretraining
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.starting.start import Start
from traxel.trainer.state import Learner
from traxel.trainer.tracking.metrics import DeclaredMetrics, Metric

logger = logging.getLogger(__name__)

IMAGINED = "imagined"
_DEFAULT_N_STARTS = 256
_DEFAULT_REPLAY_STEPS = 10_000

OF_ENSEMBLES = {
    DISAGREEMENT: Metric(
        f"{IMAGINED}/disagreement", "The ensemble's mean disagreement in the imagined episodes that ended.", IMAGINED
    ),
    CUT: Metric(f"{IMAGINED}/cut_rate", "The share of imagined episodes that max_disagreement ended.", IMAGINED),
}


def imagined(metric: Metric) -> Metric:
    """Declares the curve that a metric of training has in imagination."""
    description = f"What {metric.tag} is to real training."
    return Metric(f"{IMAGINED}/{metric.tag}", description, IMAGINED, metric.reduction, metric.must_be_finite)


class Imagination(Phase):
    """A part is one of the trainer's epochs, with the model in place of the environment. The last is the switch.

    The learner goes through the switch whole: weights, optimizer, target networks and normalizers. Imagined
    transitions stay in a replay buffer at first, so that no critic is fitted to a few real ones alone.

    Args:
      settings, model: What the user has given.
      collector: Plays in the model.
      experience: Learns from that collector, as the trainer does from the real one.
      real_collector: Gives the first observations.
      store: The trainer's replay buffer, if its imagined transitions go there.
      of_algorithm: Declares what the algorithm returns.
    """

    name = IMAGINED

    def __init__(
        self,
        settings: ImaginationSettings,
        model: GivenModel,
        collector: SimulatedCollector,
        experience: Experience,
        real_collector: Collector,
        store: ReplayStore | None,
        of_algorithm: Iterable[Metric],
    ) -> None:
        self._settings, self._model, self._store = settings, model, store
        self._collector, self._experience = collector, experience
        self._first_observations: Callable[[int, int], Tree] = real_collector.first_observations
        of_training = [N_TRAJECTORIES, AVG_RETURN, AVG_LENGTH, *of_algorithm]
        self._declared = DeclaredMetrics(of_training)
        self._of_ensemble = OF_ENSEMBLES if model.module.has_disagreement else {}
        self.metrics = [*map(imagined, of_training), *self._of_ensemble.values()]

    def start(self, start: Start, saved: NamedArrays) -> None:
        resumed, seed = start.resumed, derive_seed(start.seed, IMAGINED)
        self._epoch, self._has_switched = int(saved.get("epoch", 0)), bool(saved.get("has_switched", False))
        self._imagined_rows = range(*saved.get("rows", (0, 0)))
        if resumed and self._has_switched:
            if (n_before := resumed.settings["n_imagined_steps"]) != self._settings.n_imagined_steps:
                raise UsageError(
                    f"This run has left imagination, so n_imagined_steps cannot change. Set it to {n_before} again, "
                    "or choose a new output_dir."
                )
            return
        self._learned = self._model.restore(resumed) if resumed else self._model.read()
        n_starts = self._settings.n_imagined_starts or _DEFAULT_N_STARTS
        blank = self._model.module.spaces.observation.blank(n_starts)
        kept = {name: array for name, array in saved.items() if name.partition("/")[0] == "starts"}
        if mismatches({"starts": blank}, kept):
            self._starts = self._model.module.spaces.observation.cast(self._first_observations(seed, n_starts))
        else:
            self._starts = from_named({"starts": blank}, kept)["starts"]
        self._collector.load(self._learned, self._starts)
        if resumed:
            self._collector.resume(seed, under("collector", saved))
        else:
            self._collector.start(seed)

    @property
    def is_due(self) -> bool:
        return not self._has_switched

    @property
    def pretraining(self) -> Pretraining:
        return Pretraining(self.is_due, self.step, self._settings.n_imagined_steps if self.is_due else self.step)

    def run_part(self, learner: Learner, clock: Clock) -> tuple[Learner, Mapping[str, float]]:
        if self.step >= self._settings.n_imagined_steps:
            self._switch()
            return learner, {}
        learner, n_steps, parts = self._experience.run_epoch(learner, self._epoch, clock)
        self.step, self._epoch = self.step + n_steps, self._epoch + 1
        report = reports.join(parts)
        try:
            reports.check(report, self._declared, self.step - n_steps, self.step, self._collector.shape[1])
        except RunError as error:
            raise RunError(
                f"In imagination, where the world model is the environment: {error} "
                "If the model runs away in long episodes, lower imagined_horizon."
            ) from error
        return learner, self._points(report)

    def beginning_epoch(self, n_real_epochs: int) -> int | None:
        return self._epoch + 1 if self.step < self._settings.n_imagined_steps else None

    def after_epoch(self, step: int) -> Mapping[Metric, Any]:
        self._drop_imagined_rows(step)
        return {}

    def state(self) -> Tree:
        rows = np.array([self._imagined_rows.start, self._imagined_rows.stop], np.int64)
        state = {"epoch": np.int64(self._epoch), "has_switched": np.bool_(self._has_switched), "rows": rows}
        return state if self._has_switched else state | {"starts": self._starts, "collector": self._collector.state()}

    def components(self) -> Mapping[str, Learner]:
        return {} if self._has_switched else {COMPONENT: self._learned}

    def _switch(self) -> None:
        logger.info("After %s imagined steps, training goes on in the real environment.", f"{self.step:,}")
        self._has_switched = True
        if self._store:
            self._store.end_episodes()
            self._imagined_rows = self._store.span()
            self._drop_imagined_rows(step=0)

    def _drop_imagined_rows(self, step: int) -> None:
        """Leaves the share of them that is due at this real step."""
        if not (self._store and (rows := self._imagined_rows)):
            return
        given = self._settings.imagined_replay_steps
        n_steps = _DEFAULT_REPLAY_STEPS if given is None else given
        if step < n_steps:
            self._store.drop_rows_before(rows.start + len(rows) * step // n_steps)
        else:
            self._store.drop_rows_before(rows.stop)
            self._imagined_rows = range(0)

    def _points(self, report: reports.Report) -> dict[str, float]:
        by_mode = reports.scalars(report, self._declared).values()
        points = {f"{IMAGINED}/{tag}": value for scalars in by_mode for tag, value in scalars.items()}
        means = tallies.means(READING, *reports.info_totals(report))
        of_ensemble = {metric.tag: means[key][0] for key, metric in self._of_ensemble.items()}
        return points | {tag: value for tag, value in of_ensemble.items() if value is not None}
