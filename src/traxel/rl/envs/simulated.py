"""A world model as an environment."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from traxel.errors import UsageError, summarize
from traxel.models.model import Tree
from traxel.models.world.world_model import Steps, WorldModel
from traxel.rl.batches import batch_dtype
from traxel.rl.envs.jax.compiled import CompiledEnv, EnvStep
from traxel.rl.envs.reading import Reading
from traxel.rl.replay.transitions import take
from traxel.rl.spaces import Space, map_space
from traxel.settings import checks
from traxel.settings.checks import OptionalFunction, Settings
from traxel.trainer.state import Learner

Rule = Callable[[Tree, Tree], Array]
"""Maps batches of the previous and the new observations to a reward or a termination for each."""

DrawStart = Callable[[PRNGKeyArray], Steps]
"""Gives the steps of one real episode so far."""

DISAGREEMENT, CUT = "disagreement", "is_cut"
READING = Reading(log_info={DISAGREEMENT: "mean", CUT: "last"})
"""Asks for the keys of a step's `info`."""

# Members that differ by as much as a usual step changes know no more than a guess of no change does.
_AUTO_MAX_DISAGREEMENT = 1.0
_DEFAULT_PENALTY = 1.0


def _check_max_disagreement(name: str, value: Any) -> Any:
    check = checks.one_of(["auto"]) if isinstance(value, str) else checks.optional_limit
    return check(name, value)


@dataclasses.dataclass(frozen=True)
class SimulationSettings(Settings):
    """Rewards and terminations in a world model.

    Attributes:
      reward_fn (Callable | None): A JAX function of batches of previous and new observations, which gives the rewards.
        None uses the model's learned ones.
      done_fn (Callable | None): A function like `reward_fn` that gives the terminations, such as a `DoneOutside`.
      max_disagreement: Truncates an episode after a step at which an ensemble's members disagree by more than this.
        'auto' means 1, the size of a usual step's change, and None never truncates.
      disagreement_penalty: Lowers each reward by this times the ensemble's disagreement, in standard deviations of the
        data's rewards. None means 1 for an ensemble.
    """

    reward_fn: OptionalFunction = None
    done_fn: OptionalFunction = None
    max_disagreement: Annotated[float | str | None, _check_max_disagreement] = "auto"
    disagreement_penalty: Annotated[float | None, checks.optional(checks.number(0))] = None

    def check_fits(self, model: WorldModel) -> None:
        for name in ("reward_fn", "done_fn"):
            _check_rule(name, getattr(self, name), model.spaces.observation.blank(2))
        if not model.has_disagreement and (self.disagreement_penalty or isinstance(self.max_disagreement, float)):
            name = "disagreement_penalty" if self.disagreement_penalty else "max_disagreement"
            raise UsageError(
                f"{name} would be ignored, because this world model is no ensemble. Leave it out, or train an "
                "MLPWorldModel(n_members=5)."
            )

    def refuse_all(self, reason: str) -> None:
        for field in dataclasses.fields(self):
            if getattr(self, field.name) != field.default:
                raise UsageError(f"{reason}, and {field.name} would be ignored. Leave it out.")

    @property
    def penalty(self) -> float:
        return _DEFAULT_PENALTY if self.disagreement_penalty is None else self.disagreement_penalty

    @property
    def disagreement_limit(self) -> float | None:
        return _AUTO_MAX_DISAGREEMENT if isinstance(self.max_disagreement, str) else self.max_disagreement


class SimulatedEnv(CompiledEnv):
    """Its `variables` and the arrays of `draw_start` may be traced, so that new ones need no new program.

    With the real environment's `observation_space`, it shows bytes wherever that does, though the model gives floats.
    """

    def __init__(
        self,
        model: WorldModel,
        variables: Tree,
        draw_start: DrawStart,
        settings: SimulationSettings,
        max_episode_steps: int | None = None,
        observation_space: Space | None = None,
    ) -> None:
        self._model, self._settings = model, settings
        self.variables, self.draw_start, self.max_episode_steps = variables, draw_start, max_episode_steps
        self.observation_space = model.spaces.observation.space() if observation_space is None else observation_space
        self.action_space = model.spaces.action.space()

    def reset(self, key: PRNGKeyArray) -> tuple[Steps, Tree]:
        past = self.draw_start(key)
        return past, self._shown(past.latest)

    def step(self, state: Steps, action: Array, key: PRNGKeyArray) -> EnvStep:
        model, settings, (model_key, termination_key) = self._model, self._settings, jax.random.split(key)
        observation, reward, logit, disagreement = model.imagine(self.variables, state, action[None], model_key, 1.0)
        terminated = logit > jax.random.logistic(termination_key)
        if settings.reward_fn:
            reward = settings.reward_fn(state.latest, observation)
        if settings.done_fn:
            terminated = settings.done_fn(state.latest, observation)
        if model.has_disagreement:
            reward -= settings.penalty * model.reward_scale(self.variables) * disagreement
        # A termination would be a prize where rewards are negative, and a truncation is bootstrapped.
        is_cut = disagreement > (settings.disagreement_limit or jnp.inf)
        info = {DISAGREEMENT: disagreement, CUT: is_cut & ~jnp.asarray(terminated, bool)}
        return EnvStep(
            state.followed_by(action[None], observation), self._shown(observation), reward, terminated, is_cut, info
        )

    def _shown(self, batch_of_one: Tree) -> Tree:
        return map_space(_in_type_of, self.observation_space, take(batch_of_one, 0))


def variables_of(model: Learner) -> Tree:
    return {"params": model.weights, **model.model_state}


def as_context(model: WorldModel, observations: Tree, actions: Array) -> Steps:
    """Takes [batch, time, ...], each action beside the observation that it led to, and fits that to the window."""
    assert model.window
    (n, length), window = actions.shape[:2], model.window
    parts = (
        jax.tree.map(lambda *both: jnp.concatenate(both, axis=1)[:, -window:], each.blank(n, window), each.cast(x))
        for x, each in zip((observations, actions), model.spaces, strict=True)
    )
    return Steps(*parts, jnp.full(n, min(length, model.window)))  # type: ignore[call-arg]


def starting_among(model: WorldModel, first_observations: Tree) -> DrawStart:
    """Returns a function that picks one of a batch. It is a pytree, whose leaves are the batch's."""
    return jax.tree_util.Partial(functools.partial(_pick_start, model), first_observations)


def _in_type_of(space: Space, values: Array) -> Array:
    needs_rounding = batch_dtype(space) is np.uint8 and values.dtype != np.uint8
    return jnp.clip(jnp.round(values), 0, 255).astype(np.uint8) if needs_rounding else values


def _pick_start(model: WorldModel, first_observations: Tree, key: PRNGKeyArray) -> Steps:
    start = jax.tree.map(lambda leaf: jax.random.choice(key, leaf, (1, 1)), first_observations)  # One key, so one row.
    return as_context(model, start, model.spaces.action.blank(1, 1))


def _check_rule(name: str, rule: Rule | None, observations: Tree) -> None:
    wanted = f"{name} must map two batches of observations to a value for each row, by JAX operations"
    n = len(jax.tree.leaves(observations)[0])
    try:
        shape = rule and jax.eval_shape(lambda x: jnp.asarray(rule(x, x)), observations).shape
    except Exception as error:
        raise UsageError(f"{wanted}, but fails ({summarize(error)}).") from error
    if shape not in (None, (), (n,)):
        raise UsageError(f"{wanted}, but gives shape {shape} for {jax.tree.map(jnp.shape, observations)}.")
