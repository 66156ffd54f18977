"""Open-loop prediction: a model gets some true steps, and then its own observations with the true actions."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self

import jax
import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.names import names_of
from traxel.models.world.world_model import WorldModel, at_time
from traxel.rl.envs.simulated import as_context
from traxel.rl.replay.transitions import take
from traxel.seeds import KeyData, derive_key
from traxel.settings import checks
from traxel.settings.checks import Count, Settings
from traxel.trainer.distributed.devices import as_key
from traxel.trainer.tracking.metrics import Metric
from traxel.world_model.episodes import Episodes
from traxel.world_model.error_table import (
    FOLDER,
    ErrorTable,
    HorizonError,
    disagreement,
    no_change_error,
    prediction_error,
)
from traxel.world_model.pictures import MOST_SEQUENCES, Trajectories
from traxel.world_model.simulation import imagine_along

_DEFAULT_HORIZONS = (1, 3, 10)
_MOST_DEFAULT_SEQUENCES = 256
_ELEMENTS_IN_A_BATCH = 1 << 18


@dataclasses.dataclass(frozen=True)
class OpenLoopSettings(Settings):
    """As in `SerializedModelEvaluation`."""

    context_lengths: Annotated[Any, checks.tuple_of(checks.check_natural)]
    horizon_lengths: Annotated[Any, checks.tuple_of(checks.check_count)]
    n_sequences: Count
    temperature: Annotated[float | None, checks.optional(checks.number(0))]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.context_lengths or not self.horizon_lengths:
            raise UsageError("context_lengths and horizon_lengths must each have an entry. Give (1,) or more.")

    @classmethod
    def default(cls, model: WorldModel, episodes: Episodes) -> Self:
        """The context is all that the model sees, if the episodes leave room. No noise is drawn."""
        assert model.window
        room = int(episodes.n_left.max()) - max(_DEFAULT_HORIZONS)
        n_sequences = min(_MOST_DEFAULT_SEQUENCES, _batch_size(model))
        return cls(max(1, min(model.window - 1, room)), _DEFAULT_HORIZONS, n_sequences, 0.0).within(episodes)

    def within(self, episodes: Episodes) -> Self:
        """Shortens the lengths to what the longest episode has room for."""
        longest = int(episodes.n_left.max())
        contexts = sorted({min(context, longest - 1) for context in self.context_lengths})
        horizons = sorted({min(horizon, longest - contexts[-1]) for horizon in self.horizon_lengths})
        return dataclasses.replace(self, context_lengths=contexts, horizon_lengths=horizons)

    def metrics(self, model: Any) -> list[Metric]:
        is_world_model = isinstance(model, WorldModel)
        whole = [(context, horizon) for context in self.context_lengths for horizon in self.horizon_lengths]
        places = [(*at, part) for part in (_parts_of(model) if is_world_model else [""]) for at in whole]
        furthest = (*max(whole), "")

        def led_by_furthest(declare: Callable[..., Metric], at: tuple[Any, ...], line: str) -> Metric:
            return dataclasses.replace(declare(*at), headline=f"prediction_error/{line}" if at == furthest else None)

        return [
            *(led_by_furthest(prediction_error, at, "model") for at in places),
            *(led_by_furthest(no_change_error, at, "no_change") for at in places if at[0]),
            *(disagreement(*at) for at in whole if is_world_model and model.has_disagreement),
        ]


class _Sequences(NamedTuple):
    """Each is [sequence, time, ...], the longest first. `is_real` ends with a sequence's episode."""

    observations: Tree
    actions: npt.NDArray[Any]
    is_real: npt.NDArray[np.bool_]


class OpenLoop:
    """Measures a model on the same sequences of these episodes each time."""

    def __init__(self, model: WorldModel, episodes: Episodes, settings: OpenLoopSettings) -> None:
        _check(model, episodes, settings)
        self._model, self._settings = model, settings
        self._sequences = {context: _choose(episodes, context, settings) for context in settings.context_lengths}
        self._imagine = jax.jit(self._imagine_purely)

    def run(self, variables: Tree, seed: int, step: int) -> tuple[ErrorTable, dict[int, Trajectories]]:
        """Returns the errors, and for each context a few of the longest sequences."""
        rows, examples = [], {}
        for context, sequences in self._sequences.items():
            predicted, disagreements = self._predict(variables, context, derive_key(seed, FOLDER, step, context))
            for horizon in self._settings.horizon_lengths:
                rows += self._errors_at(context, horizon, predicted, disagreements)
            lengths = sequences.is_real.sum(axis=1)
            shown = np.unique(np.linspace(0, (lengths == lengths[0]).sum() - 1, MOST_SEQUENCES).astype(int))
            examples[context] = Trajectories(take(sequences.observations, shown), take(predicted, shown))
        return ErrorTable(rows), examples

    def _predict(self, variables: Tree, context: int, key: KeyData) -> Any:
        """Goes batch by batch, since a step of large frames takes much memory."""
        observations, actions, _ = self._sequences[context]
        known, size = (at_time(observations, slice(context)), actions), _batch_size(self._model)
        batches = [
            jax.device_get(self._imagine(variables, *take(known, slice(start, start + size)), key, start))
            for start in range(0, len(actions), size)
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)

    def _imagine_purely(self, variables: Tree, observations: Tree, actions: Any, key: KeyData, start: Any) -> Any:
        context = jax.tree.leaves(observations)[0].shape[1]
        temperature = 1.0 if self._settings.temperature is None else self._settings.temperature
        past, own_key = (
            as_context(self._model, observations, actions[:, :context]),
            jax.random.fold_in(as_key(key), start),
        )
        imagined = imagine_along(self._model, variables, past, actions[:, context:], own_key, temperature)
        return imagined.observation, imagined.disagreement

    def _errors_at(self, context: int, horizon: int, predicted: Tree, disagreements: Any) -> list[HorizonError]:
        observations, _, is_real = self._sequences[context]
        reaches = is_real[:, context + horizon - 1]

        def errors_of(guesses: Tree, time: int) -> Sequence[float]:
            truth = at_time(observations, context + horizon - 1)
            return _mean_squared_errors(*take((at_time(guesses, time), truth), reaches))

        errors = errors_of(predicted, horizon - 1)
        baselines = errors_of(observations, context - 1) if context else [None] * len(errors)
        rows = [
            HorizonError(context, horizon, *row) for row in zip(_parts_of(self._model), errors, baselines, strict=False)
        ]
        if self._model.has_disagreement:
            rows[0] = rows[0]._replace(disagreement=float(disagreements[reaches, horizon - 1].mean()))
        return rows


def _mean_squared_errors(guess: Tree, truth: Tree) -> list[float]:
    """Returns that of all elements, and then each leaf's."""
    pairs = list(zip(jax.tree.leaves(guess), jax.tree.leaves(truth), strict=True))
    errors = [
        float(np.square(np.subtract(*pair, dtype=np.float64)).mean()) for pair in pairs
    ]  # Bytes would wrap round.
    return [float(np.average(errors, weights=[leaf.size for leaf, _ in pairs])), *errors]


def _parts_of(model: WorldModel) -> list[str]:
    """The whole observation, and its leaves if there are several."""
    names = names_of(model.spaces.observation.blank())
    return ["", *names] if len(names) > 1 else [""]


def _batch_size(model: WorldModel) -> int:
    return math.ceil(_ELEMENTS_IN_A_BATCH / model.spaces.observation.size)


def _choose(episodes: Episodes, context: int, settings: OpenLoopSettings) -> _Sequences:
    """At least one reaches the last horizon."""
    n_left, length = episodes.n_left, context + max(settings.horizon_lengths)
    starts = np.random.default_rng(0).permutation(np.flatnonzero(n_left > context))[: settings.n_sequences]
    if (n_left[starts] < length).all():
        starts[0] = n_left.argmax()
    inputs, _, is_real = episodes.at(starts[np.argsort(-n_left[starts], kind="stable")], length)
    return _Sequences(inputs["observations"], inputs["actions"], is_real)


def _check(model: WorldModel, episodes: Episodes, settings: OpenLoopSettings) -> None:
    name, context, horizon = type(model).__name__, max(settings.context_lengths), max(settings.horizon_lengths)
    if 0 in settings.context_lengths and model.needs_context:
        raise UsageError(f"{name} cannot predict from a context of 0. Take that out of context_lengths.")
    if settings.temperature and not model.has_noise:
        raise UsageError(f"temperature would be ignored, because {name} has no noise. Leave it out.")
    if context + horizon > episodes.n_left.max():
        raise UsageError(
            f"A context of {context} and a horizon of {horizon} do not fit the longest held-out "
            f"episode, of {episodes.n_left.max()} observations. Ask for less, or give longer episodes."
        )
