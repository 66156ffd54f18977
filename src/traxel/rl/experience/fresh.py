"""On-policy experience: each rollout is learned from once, and then dropped."""

from traxel.models.model import Tree
from traxel.rl.collectors.collector import Collector
from traxel.rl.collectors.compiled import FusedEpoch
from traxel.rl.experience.experience import Epoch, Experience, FusedCall, Pace
from traxel.rl.tracking import reports
from traxel.rl.types import Algorithm, EpisodeTotals, Rollout
from traxel.seeds import KeyData
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.distributed.devices import as_key
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner


class FreshExperience(Experience):
    def __init__(self, algorithm: Algorithm, collector: Collector, pace: Pace, should_keep_play: bool) -> None:
        self._algorithm, self._pace, self._should_keep_play = algorithm, pace, should_keep_play
        self._run_epoch = collector.epoch_runner(self._consume, pace.n_rounds)

    def start(self, learner: Learner, seed: int, checkpoint: Checkpoint | None, episodes_go_on: bool) -> Learner:
        return learner

    def run_epoch(self, learner: Learner, epoch: int, clock: Clock) -> Epoch:
        learner, _, parts = self._run_epoch(learner, (), epoch, clock)
        return Epoch(learner, self._pace.epoch_size, parts)

    def next_fused_call(self, learner: Learner, epoch: int, clock: Clock) -> FusedCall | None:
        run = self._run_epoch
        return FusedCall(run, run.arguments(learner, (), epoch, clock)) if isinstance(run, FusedEpoch) else None

    def _consume(
        self, learner: Learner, replay: Tree, rollout: Rollout, totals: EpisodeTotals, key: KeyData, clock: Clock
    ) -> tuple[Learner, Tree, reports.Report]:
        learner, metrics = self._algorithm.learn(learner, rollout, as_key(key), clock)
        report = reports.of_collecting(rollout, totals, self._should_keep_play)
        return learner, replay, report._replace(metrics=reports.of_learning(metrics).metrics)
