"""What a run on a world model's data needs no setting for: the loss, the metrics and `srl_eval`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Discrete

from traxel.models.world.world_model import WorldModel
from traxel.supervised import TrainingStepCallback
from traxel.supervised.metrics.per_example import MetricFn, bare
from traxel.world_model.episodes import Windows
from traxel.world_model.evaluation import SerializedModelEvaluation
from traxel.world_model.losses import observation_loss, reward_loss, termination_loss, world_model_loss
from traxel.world_model.open_loop import OpenLoopSettings


class WorldModelData(Windows):
    def default_loss(self) -> MetricFn:
        return world_model_loss

    def default_metrics(self, loss_fn: MetricFn) -> dict[str, MetricFn]:
        is_series = self.episodes.spaces[1] == Discrete(1)
        if bare(loss_fn) is not world_model_loss or is_series:
            return super().default_metrics(loss_fn)
        return {"loss": loss_fn} | {part.__name__: part for part in (observation_loss, reward_loss, termination_loss)}

    def default_callbacks(self, module: Any, eval_task: Any) -> Sequence[TrainingStepCallback]:
        if not isinstance(module, WorldModel) or self.episodes.n_left.max() < 2:
            return ()
        settings = OpenLoopSettings.default(module, self.episodes)
        return [SerializedModelEvaluation(eval_task=eval_task, **dataclasses.asdict(settings))]
