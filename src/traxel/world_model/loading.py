"""A trained world model, loaded for use."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.inference.world_models import read_world_model
from traxel.models.model import Tree
from traxel.models.world.ranges import Range, ValueRange
from traxel.rl.envs.jax.compiled import CompiledEnv
from traxel.rl.envs.simulated import Rule, SimulatedEnv, SimulationSettings, as_context, starting_among
from traxel.seeds import derive_key
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.supervised import Inputs
from traxel.supervised.data.batch import to_numbers
from traxel.supervised.data.described import description_of
from traxel.supervised.trained.model import TrainedModel, load_model
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.distributed.devices import as_key
from traxel.world_model.episodes import Windows
from traxel.world_model.error_table import ErrorTable
from traxel.world_model.evaluation import recorded_settings
from traxel.world_model.losses import world_model_loss
from traxel.world_model.open_loop import OpenLoop, OpenLoopSettings
from traxel.world_model.simulation import imagine_along


class _PredictedSteps(NamedTuple):
    observations: Tree
    rewards: npt.NDArray[np.float32]
    terminations: npt.NDArray[np.float32]


class Prediction(_PredictedSteps):
    """What a world model predicts. Each array is [batch, horizon, ...].

    Args:
      observations (pytree): The predicted observations, nested as the space is.
      rewards (array): The predicted rewards.
      terminations (array): The probability that the episode ends at each step.

    Attributes:
      disagreements (array | None): An ensemble's disagreement at each step, or None. It is no item of the tuple, so
        that unpacks alike for every model.
    """

    disagreements: npt.NDArray[np.float32] | None = None


class TrainedWorldModel(TrainedModel):
    """A trained world model, as `load_world_model` returns it.

    Attributes:
      observation_space (Space): The Gymnasium space of its observations.
      action_space (Space): The Gymnasium space of its actions.
    """

    def __init__(self, checkpoint: Checkpoint, model: Any = None) -> None:
        super().__init__(checkpoint, model)
        self.observation_space, self.action_space = (value_range.space() for value_range in self._module.spaces)
        self._imagine = jax.jit(self._imagine_purely)

    def predict(
        self,
        observations: Any,
        actions: Any = None,
        *,
        horizon: int | None = None,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> Prediction:
        """Predicts H steps from a context of C observations.

        Args:
          observations (array | pytree): The context, as [batch, C, ...].
          actions (array | None): The action after each observation of the context, and then those for the predicted
            ones, as [batch, C - 1 + H, ...].
          horizon: H, for a time series, which has no actions.
          temperature: The scale of the noise. 0 takes the likeliest outcome or an ensemble's mean, and 1 samples.
          seed: The seed for sampling.
        """
        seen, acted = self._module.spaces
        observations = _checked("observations", observations, seen, 2)
        if (actions is None) == (horizon is None) or (actions is None and self._module.predicts_outcomes):
            raise UsageError("predict takes actions; or, for a time series, a horizon in their place.")
        n, n_context = jax.tree.leaves(observations)[0].shape[:2]
        if actions is None:
            actions = acted.blank(n, n_context - 1 + checks.check_count("horizon", horizon))
        actions = _checked("actions", actions, acted, 2)
        if len(actions) != n or actions.shape[1] < n_context:
            raise UsageError(
                f"This context needs {n} rows of {n_context} or more actions, but they have shape {actions.shape}."
            )
        if checks.number(0)("temperature", temperature) and not self._module.has_noise:
            raise UsageError("temperature would be ignored, because this world model has no noise. Leave it out.")
        key = derive_key(checks.check_natural("seed", seed), "prediction")
        *steps, disagreements = jax.device_get(
            self._imagine(self._variables(), observations, actions, key, float(temperature))
        )
        prediction = Prediction(*steps)
        prediction.disagreements = disagreements if self._module.has_disagreement else None
        return prediction

    @documented(SimulationSettings)
    def as_env(
        self,
        first_observations: Any,
        max_episode_steps: int,
        reward_fn: Rule | None = None,
        done_fn: Rule | None = None,
        *,
        max_disagreement: float | str | None = "auto",
        disagreement_penalty: float | None = None,
    ) -> CompiledEnv:
        """Returns the model as a `CompiledEnv`, for any trainer. An ensemble's `info` has its `disagreement`.

        Args:
          first_observations (array | pytree): A batch of observations. Each episode starts from a random one of them.
          max_episode_steps: The time limit of an episode.
        """
        settings = SimulationSettings(reward_fn, done_fn, max_disagreement, disagreement_penalty)
        settings.check_fits(self._module)
        starts = _checked("first_observations", first_observations, self._module.spaces.observation, 1)
        draw_start = starting_among(self._module, jax.tree.map(jnp.asarray, starts))
        return SimulatedEnv(self._module, self._variables(), draw_start, settings, max_episode_steps)

    def prediction_errors(
        self,
        inputs: Any,
        *,
        context_lengths: Any = None,
        horizon_lengths: Any = None,
        n_sequences: int | None = None,
        temperature: float | None = None,
    ) -> ErrorTable:
        """Returns the error at each horizon beside that of predicting no change, as rows that print as a table.

        Args:
          inputs (Inputs): What `episode_inputs` or `series_inputs` returns, for its held-out episodes; or its
            `train_data`.
          context_lengths (list[int] | None): How many true steps the model gets. Here and below, None means the run's
            own setting.
          horizon_lengths (list[int] | None): How far ahead to measure. The run's own are cut to what these episodes
            reach.
          n_sequences: How many sequences to try for each context length.
          temperature: The scale of the model's noise. 0 takes its best guess.
        """
        data = description_of(inputs.eval_data if isinstance(inputs, Inputs) else inputs)
        if not isinstance(data, Windows):
            raise UsageError(
                "A world model is measured on the held-out episodes of episode_inputs or series_inputs, and these "
                "inputs have none. Give those, with an eval_fraction above 0."
            )
        model, episodes = self._module, data.episodes
        model.suited_to(episodes.spaces, model.window)  # It refuses other spaces.
        own = recorded_settings(self.settings) or OpenLoopSettings.default(model, episodes)
        given = {
            "context_lengths": context_lengths,
            "horizon_lengths": horizon_lengths,
            "n_sequences": n_sequences,
            "temperature": temperature,
        }
        settings = dataclasses.replace(own.within(episodes), **{name: x for name, x in given.items() if x is not None})
        open_loop = OpenLoop(model, episodes, settings)
        return open_loop.run(self._variables(), self.settings["random_seed"], self.training_step)[0]

    def _stock_loss(self) -> Any:
        return world_model_loss

    def _variables(self) -> Any:
        return {"params": self._network[0], **self._network[1]}

    def _imagine_purely(self, variables: Any, observations: Any, actions: Any, key: Any, temperature: Any) -> Any:
        n_context = jax.tree.leaves(observations)[0].shape[1]
        context = as_context(self._module, observations, jnp.roll(actions[:, :n_context], 1, axis=1))
        imagined = imagine_along(
            self._module, variables, context, actions[:, n_context - 1 :], as_key(key), temperature
        )
        return imagined.observation, imagined.reward, jax.nn.sigmoid(imagined.termination_logit), imagined.disagreement


@documented(load_model)
def load_world_model(path: PathLike, model: Any = None, *, step: int | str = "latest") -> TrainedWorldModel:
    """Returns the world model of a supervised run, or of a run of SimPLe or MBPO."""
    return TrainedWorldModel(read_world_model(path, step), model)


def _checked(name: str, values: Tree, value_range: Range, n_leading_axes: int) -> Tree:
    leaves = zip(value_range.flatten(values), value_range.leaves, strict=True)
    arrays = [_checked_array(name, *pair, n_leading_axes) for pair in leaves]
    if len(shapes := {array.shape[:n_leading_axes] for array in arrays}) > 1:
        raise UsageError(f"The parts of {name} must be equally long, but lead with the shapes {sorted(shapes)}.")
    return value_range.unflatten(arrays)


def _checked_array(name: str, values: Any, value_range: ValueRange, n_leading_axes: int) -> npt.NDArray[Any]:
    array = to_numbers(f"The {name}", values)
    if array.ndim < n_leading_axes or array.shape[n_leading_axes:] != value_range.shape or not array.size:
        axes = ", ".join(map(str, (*("batch", "time")[:n_leading_axes], *value_range.shape)))
        raise UsageError(f"{name} must have shape [{axes}], but has {list(array.shape)}.")
    flat = array.reshape(-1, value_range.size)
    is_wrong = (
        (flat < value_range.low) | (flat > value_range.high) | (flat != flat.round())
        if value_range.has_fixed_bounds
        else ~np.isfinite(flat)
    )
    if is_wrong.any():
        raise UsageError(f"{name} must lie in {value_range.space()}, but {flat[is_wrong][0]} is among them.")
    return value_range.cast(array)
