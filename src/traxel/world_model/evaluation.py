"""`srl_eval`: how far a world model's predictions stray."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from traxel.errors import UsageError
from traxel.models.world.world_model import WorldModel
from traxel.settings import checks
from traxel.settings.documentation import documented
from traxel.supervised import EvalTask, Loop, TrainingStepCallback
from traxel.supervised.data.described import description_of
from traxel.trainer.running.timetable import check_steps, includes
from traxel.trainer.tracking.metrics import Metric
from traxel.world_model.episodes import Windows
from traxel.world_model.error_table import FOLDER, pictures
from traxel.world_model.open_loop import OpenLoop, OpenLoopSettings
from traxel.world_model.pictures import draw_trajectories


@documented()
class SerializedModelEvaluation(TrainingStepCallback):
    """A callback that measures any world model's multi-step prediction error, and logs it under `srl_eval`.

    The model gets C true steps, and then its own predictions with the true actions. Horizon H is the H-th prediction.

    Args:
      eval_at (int | list[int] | Callable | None): When to measure: a period, a list of steps, or a function from the
        step to a bool. None follows the loop's own evaluations.
      eval_task: The task whose episodes to use. None means the loop's only one.
      context_lengths (list[int]): Each C. It may exceed the window, and for a serialized model it may be 0.
      horizon_lengths (list[int]): Each H. A sequence counts for the horizons that its episode reaches.
      n_sequences: How many held-out sequences are tried for each C. They are always the same.
      temperature: The scale of the model's noise. 0 takes its best guess. None means 1 for a model that has noise.
    """

    def __init__(
        self,
        loop: Loop | None = None,
        *,
        eval_at: Any = None,
        eval_task: EvalTask | None = None,
        context_lengths: Any = (1,),
        horizon_lengths: Any = (1,),
        n_sequences: int = 256,
        temperature: float | None = None,
    ) -> None:
        super().__init__(loop)
        is_period = isinstance(eval_at, int | float)
        self._eval_at = (checks.check_count if is_period else checks.optional(check_steps))("eval_at", eval_at)
        self._eval_task = eval_task
        self._settings = OpenLoopSettings(context_lengths, horizon_lengths, n_sequences, temperature)

    @functools.cached_property
    def declared_metrics(self) -> Sequence[Metric]:  # type: ignore[override]
        return self._settings.metrics(getattr(self.loop, "model", None))

    def on_ready(self) -> None:
        model, tasks = self.loop.model, [self._eval_task] if self._eval_task else self.loop.eval_tasks
        if len(tasks) != 1:
            raise UsageError(
                f"The loop has {len(tasks)} evaluation tasks. Give SerializedModelEvaluation one as eval_task."
            )
        data = description_of(tasks[0].labeled_data)
        if not isinstance(model, WorldModel) or not isinstance(data, Windows):
            raise UsageError(
                "SerializedModelEvaluation is for a world model on episode_inputs or series_inputs. Leave it out."
            )
        self._open_loop = OpenLoop(model, data.episodes, self._settings)

    def call_at(self, step: int) -> bool:
        return step % self._eval_at == 0 if isinstance(self._eval_at, int) else includes(self._eval_at, step)

    def on_step_end(self, step: int) -> None:
        for picture in map(pictures, self._settings.context_lengths):
            self.loop.writer(FOLDER).describe(picture.tag, picture.description)
        self.loop.log_summary(self.evaluate(), FOLDER, stdout=False)

    def on_evaluation(self, step: int, metrics: Any) -> None:
        if self._eval_at is None:
            self.on_step_end(step)

    def evaluate(self) -> dict[str, Any]:
        """Returns the errors and the pictures by tag, from the current weights."""
        loop = self.loop
        errors, examples = self._open_loop.run(
            {"params": loop.weights, **loop.model_state}, loop.random_seed, loop.step
        )
        return errors.by_tag() | {
            pictures(context).tag: draw_trajectories(trajectories, loop.model.spaces.observation)
            for context, trajectories in examples.items()
        }

    def settings(self) -> Any:
        return {type(self).__name__: [self._eval_at, *dataclasses.astuple(self._settings)]}


def recorded_settings(run_settings: Mapping[str, Any]) -> OpenLoopSettings | None:
    """Returns those of the `SerializedModelEvaluation` that a run was given, if it was."""
    for callback in run_settings.get("callbacks", ()):
        if isinstance(callback, Mapping) and (recorded := callback.get(SerializedModelEvaluation.__name__)):
            return OpenLoopSettings(*recorded[1:])
    return None
