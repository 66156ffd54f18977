"""`srl_eval`: how far a world model's predictions stray."""

from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models import MLPWorldModel
from traxel.models.world.world_model import WorldModel
from traxel.rl.envs.simulated import as_context
from traxel.seeds import derive_key
from traxel.settings import checks
from traxel.supervised import EvalTask, Loop, Pipeline, TrainingStepCallback
from traxel.trainer.distributed.devices import as_key
from traxel.trainer.running.timetable import check_steps, includes
from traxel.trainer.tracking.metrics import Metric
from traxel.world_model.episodes import Windows
from traxel.world_model.pictures import draw_trajectories
from traxel.world_model.simulation import imagine_along

FOLDER = "srl_eval"


def prediction_error(context: object, horizon: object) -> Metric:
    description = f"The mean squared error of an observation's elements, at horizon {horizon} from context {context}."
    return Metric(f"pred_error/context_{context}/horizon_{horizon}", description, FOLDER)


def no_change_error(context: object, horizon: object) -> Metric:
    description = f"The mean squared error at horizon {horizon} of repeating the last of {context} true observations."
    return Metric(f"no_change_error/context_{context}/horizon_{horizon}", description, FOLDER)


class SerializedModelEvaluation(TrainingStepCallback):
    """Gives the model C true steps, and then its own samples with the true actions. Horizon H is the H-th sample.

    Args:
      loop: As for every callback.
      eval_at: A period, a list of steps, or a predicate. By default it goes with the loop's own evaluations.
      eval_task: Whose episodes to use. By default the loop's only one.
      context_lengths, horizon_lengths: Each C, and each H.
      n_sequences: How many sequences from the held-out episodes are tried for each C. They are always the same.
      temperature: 1 by default. 0 takes the likeliest symbols.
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
        self._eval_task, self._n_sequences = eval_task, checks.check_count("n_sequences", n_sequences)
        self._contexts = checks.tuple_of(checks.check_natural)("context_lengths", context_lengths)
        self._horizons = checks.tuple_of(checks.check_count)("horizon_lengths", horizon_lengths)
        self._temperature = checks.optional(checks.number(0))("temperature", temperature)
        if not self._contexts or not self._horizons:
            raise UsageError("context_lengths and horizon_lengths must each have an entry. Give (1,) or more.")
        self.declared_metrics = [
            *(prediction_error(context, h) for context in self._contexts for h in self._horizons),
            *(no_change_error(context, h) for context in self._contexts if context for h in self._horizons),
        ]

    def on_ready(self) -> None:
        model, tasks = self.loop.model, [self._eval_task] if self._eval_task else self.loop.eval_tasks
        if len(tasks) != 1:
            raise UsageError(
                f"The loop has {len(tasks)} evaluation tasks. Give SerializedModelEvaluation one as eval_task."
            )
        data = tasks[0].labeled_data
        data = data.source if isinstance(data, Pipeline) else data
        if not isinstance(model, WorldModel) or not isinstance(data, Windows):
            raise UsageError(
                "SerializedModelEvaluation is for a world model on episode_inputs or series_inputs. Leave it out."
            )
        if 0 in self._contexts and isinstance(model, MLPWorldModel):
            raise UsageError("MLPWorldModel cannot predict from a context of 0. Take that out of context_lengths.")
        if self._temperature and isinstance(model, MLPWorldModel):
            raise UsageError("temperature would be ignored, because MLPWorldModel has no noise. Leave it out.")
        temperature = 1.0 if self._temperature is None else self._temperature
        n_left, longest = data.episodes.n_left, max(self._horizons)
        if max(self._contexts) + longest > n_left.max():
            raise UsageError(
                f"A context of {max(self._contexts)} and a horizon of {longest} do not fit the longest held-out "
                f"episode, of {n_left.max()} observations. Ask for less, or give longer episodes."
            )
        self._sequences = {}
        for context in self._contexts:
            starts = np.random.default_rng(0).permutation(np.flatnonzero(n_left > context))[: self._n_sequences]
            if (n_left[starts] < context + longest).all():
                starts[0] = n_left.argmax()
            inputs, _, mask = data.episodes.at(starts[np.argsort(-n_left[starts], kind="stable")], context + longest)
            self._sequences[context] = inputs["observations"], inputs["actions"], mask[:, context:]
        self._imagine = jax.jit(
            lambda variables, context, actions, key: (
                imagine_along(model, variables, context, actions, as_key(key), temperature).observation
            )
        )
        self._as_context = jax.jit(lambda observations, actions: as_context(model, observations, actions))

    def call_at(self, step: int) -> bool:
        return step % self._eval_at == 0 if isinstance(self._eval_at, int) else includes(self._eval_at, step)

    def on_step_end(self, step: int) -> None:
        self.loop.log_summary(self.evaluate(), FOLDER, stdout=False)

    def on_evaluation(self, step: int, metrics: Any) -> None:
        if self._eval_at is None:
            self.on_step_end(step)

    def evaluate(self) -> dict[str, Any]:
        """Returns the errors and the pictures by tag, from the current weights."""
        variables = {"params": self.loop.weights, **self.loop.model_state}
        results: dict[str, Any] = {}
        for context, (observations, actions, mask) in self._sequences.items():
            key = derive_key(self.loop.random_seed, FOLDER, self.loop.step, context)
            past = self._as_context(observations[:, :context], actions[:, :context])
            predicted = np.asarray(self._imagine(variables, past, actions[:, context:], key))
            guesses = {prediction_error: predicted} | (
                {no_change_error: observations[:, context - 1, None]} if context else {}
            )
            for declare, guess in guesses.items():
                errors = (
                    np.square(guess - observations[:, context:], dtype=np.float64).reshape(*mask.shape, -1).mean(axis=2)
                )
                results |= {declare(context, h).tag: errors[mask[:, h - 1], h - 1].mean() for h in self._horizons}
            results[f"trajectories/context_{context}"] = draw_trajectories(
                observations, predicted, context + mask.sum(axis=1)
            )
        return results

    def settings(self) -> Any:
        return {
            type(self).__name__: [self._eval_at, self._contexts, self._horizons, self._n_sequences, self._temperature]
        }
