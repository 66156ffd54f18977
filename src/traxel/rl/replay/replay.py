"""The replay buffer as an algorithm has it, and as a user subclasses it."""

import copy
import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.rl.replay.hindsight import Hindsight
from traxel.rl.replay.ring import Indices, ReplayState, Ring
from traxel.rl.replay.settings import ReplaySpec
from traxel.rl.replay.transitions import lay_out
from traxel.rl.types import PerSample, Rollout
from traxel.settings.documentation import documented_methods
from traxel.trainer.schedules.scheduled import Clock, Scalar, value_at

_LEAST_PRIORITY = 1e-6
_OF_HINDSIGHT = 1 << 30  # An override of `read` has the same key, and may split it.

_ARGUMENTS = """
Args:
  rollout: The steps of one round, as [time, env, ...].
  indices: Rows of the buffer.
  key (random key): A key for any randomness.
  n: How many transitions to draw.
  clock: What `value_at` needs to read a schedule.
"""


class Batch(NamedTuple):
    """Transitions from a replay buffer. Each spans up to `n_step_return` steps, but never an episode's end.

    A target is `reward + discount * value(next_observation)`.

    Attributes:
      observation (pytree): The raw observation, stacked with those before it if the network stacks frames.
      action: The action as the policy sampled it: flat, and from -1 to 1 in a bounded Box.
      reward: The discounted sum of the rewards on the way.
      discount: What the value of `next_observation` is worth. It is 0 after a termination.
      next_observation (pytree): The observation to bootstrap from, in the form of `observation`.
      is_whole: False for a draw that counts for nothing, since it is no transition or part of it has left the buffer.
      weight: Each transition's importance weight in a loss.
      indices: Where each is in the buffer.
    """

    observation: Tree
    action: Array
    reward: PerSample
    discount: PerSample
    next_observation: Tree
    is_whole: Bool[Array, " batch"]
    weight: PerSample
    indices: Indices

    def mean(self, losses: PerSample) -> Scalar:
        """Returns the weighted mean over the whole transitions. Use it for every loss.

        Args:
          losses: One number for each transition.
        """
        return jnp.where(self.is_whole, self.weight * losses, 0).sum() / jnp.maximum(self.is_whole.sum(), 1)


def importance_weights(priority: PerSample, exponent: Scalar) -> PerSample:
    """(1 / priority)^exponent, scaled so that the batch's largest is 1."""
    return (priority.min() / priority) ** exponent


@documented_methods(_ARGUMENTS)
class Replay:
    """A replay buffer inside compiled code: a pytree whose methods are pure, and return a new one to change it.

    A subclass overrides any of `initial_state`, `add`, `draw`, `read`, `sample` and `with_errors`. Its attributes are
    its settings, and all that changes belongs in `state`.

    The buffer has a row for each observation, and a transition has the index of the one that it led to.
    """

    _binding: "Binding"
    _contents: ReplayState
    _added: tuple[tuple[Indices, Tree], ...]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _register(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_binding" in vars(self):
            raise UsageError(
                f"{type(self).__name__} sets {name} in a hook, which is traced and does not run at each step. "
                "Keep it in the state: return self.with_state(...)."
            )
        super().__setattr__(name, value)

    def initial_state(self) -> Tree:
        """Returns a new run's `state`. An array whose first axis is `capacity` long has an entry for each row."""
        return ()

    def add(self, rollout: Rollout) -> Self:
        """Takes each round that is collected. An override calls this one once, with arrays of the same shapes."""
        contents, *new = self._binding.ring.add(self._contents, rollout)
        return self._changed(_contents=contents, _added=(*self._added, tuple(new)))

    def draw(self, key: PRNGKeyArray, n: int, clock: Clock) -> tuple[Indices, PerSample]:
        """Returns n indices, and their weights in the loss. It draws uniformly, or by priority."""
        if self._contents.priorities is None:
            return self._binding.ring.draw_uniformly(self._contents, key, n), jnp.ones(n)
        indices, priority = self._contents.priorities.draw(key, n)
        return indices, importance_weights(priority, value_at(self.spec.importance_exponent, clock))

    def read(self, indices: Indices, key: PRNGKeyArray) -> Batch:
        """Returns the transitions at these indices, relabelled if there is `hindsight`. Unused parts cost nothing."""
        steps = self._binding.ring.n_step_transitions(self._contents, indices, self.spec.gamma, self.spec.n_step_return)
        steps = steps._replace(is_whole=steps.is_whole & (indices >= 0) & (indices < self.capacity))
        if hindsight := self._binding.hindsight:
            steps = hindsight.relabelled(self._contents, indices, steps, jax.random.fold_in(key, _OF_HINDSIGHT))
        return Batch(*steps, jnp.ones(len(indices)), indices)

    def sample(self, key: PRNGKeyArray, n: int, clock: Clock) -> Batch:
        """Draws n transitions and reads them."""
        drawn = self.draw(key, n, clock)
        if not isinstance(drawn, tuple) or [jnp.shape(part) for part in drawn] != [(n,), (n,)]:
            raise UsageError(f"{type(self).__name__}.draw must return (indices, weights), with n = {n} of each.")
        batch = self.read(drawn[0], jax.random.fold_in(key, 2))
        if not isinstance(batch, Batch):
            raise UsageError(f"{type(self).__name__}.read must return a Batch: super().read(...)._replace(...).")
        return batch._replace(weight=batch.weight * drawn[1])

    def with_errors(self, batch: Batch, errors: PerSample) -> Self:
        """Is called after each update, and returns the buffer. A prioritized one makes priorities of the errors.

        Args:
          batch: The batch that was learned from.
          errors: Each transition's TD error; in AWR the critic's error, and in cloning the loss.
        """
        if self._contents.priorities is None:
            return self
        new = jnp.where(batch.is_whole, jnp.abs(errors), 0) + _LEAST_PRIORITY
        priorities = self._contents.priorities.updated(batch.indices, new**self.spec.priority_exponent)
        return self._changed(_contents=self._contents._replace(priorities=priorities))

    @property
    def state(self) -> Tree:
        """A subclass's own arrays. They are saved and resumed with the buffer."""
        return self._contents.own

    def with_state(self, state: Tree) -> Self:
        """Returns the buffer with another `state`.

        Args:
          state (pytree): Arrays of the shapes and types that `initial_state` gave.
        """
        if (new := _form(state)) != (old := _form(self.state)):
            raise UsageError(f"{type(self).__name__}'s state must stay as initial_state gave it, {old}, but is {new}.")
        return self._changed(_contents=self._contents._replace(own=state))

    @property
    def spec(self) -> ReplaySpec:
        """What the algorithm has asked for."""
        return self._binding.spec

    @property
    def capacity(self) -> int:
        """How many rows there are in all."""
        return self._binding.ring.capacity

    @property
    def size(self) -> Int[Array, ""]:
        """How many rows are in use."""
        return self._contents.size

    @property
    def is_ready(self) -> Bool[Array, ""] | bool:
        """Whether it holds `min_replay_size` observations, or a dataset."""
        return self.size >= self.spec.min_replay_size if self.spec.min_replay_size else True

    def indices_at(self, ages: Indices) -> Indices:
        """Returns the indices of the rows with these ages.

        Args:
          ages: The newest row has age 0, and the oldest `size` - 1.
        """
        return self._binding.ring.indices_at(self._contents, ages)

    def ages_of(self, indices: Indices) -> Indices:
        """Returns how many rows are newer than each of these."""
        return self._binding.ring.indices_at(self._contents, indices)

    def indices_for(self, rollout: Rollout) -> Int[Array, "time env"]:
        """Returns those that the rollout's transitions get, if it is the next to be added."""
        offsets = lay_out(rollout, self._contents.tails, jnp).offsets[rollout.reward.size :]
        return (self._contents.cursor + offsets.reshape(rollout.reward.shape)) % self.capacity

    def previous(self, indices: Indices) -> tuple[Indices, Bool[Array, " batch"]]:
        """Returns the row before each in its episode, or the same where the buffer has none, and where it has one."""
        previous = self._binding.ring.previous(self._contents, indices)
        return previous, previous != indices

    def following(self, indices: Indices) -> tuple[Indices, Bool[Array, " batch"]]:
        """Returns the row after each in its episode, or the same where the buffer has none, and where it has one."""
        return self._binding.ring.following(self._contents, indices), self._contents.next_offset[indices] > 0

    def _changed(self, **parts: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(parts)
        return changed


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """All of a `Replay` but its arrays. Only those pass between compiled calls, so runs can share a program.

    Attributes:
      hooks: The object as it was made, with no buffer.
    """

    hooks: Replay
    ring: Ring
    spec: ReplaySpec
    hindsight: Hindsight | None = None

    def overrides(self, hook: str) -> bool:
        return getattr(type(self.hooks), hook) is not getattr(Replay, hook)

    def bind(self, contents: ReplayState) -> Replay:
        replay = copy.copy(self.hooks)
        vars(replay).update(_binding=self, _contents=contents, _added=())
        return replay

    def contents_of(self, replay: Any, source: str) -> ReplayState:
        """`source` names the function that gave it."""
        if not isinstance(replay, Replay):
            raise UsageError(f"{source} must return the replay, but gives a {type(replay).__name__} in its place.")
        return vars(replay)["_contents"]

    def add(self, contents: ReplayState, rollout: Rollout) -> tuple[ReplayState, Indices, Tree]:
        """As `Ring.add`, through the hook."""
        replay, source = self.bind(contents).add(rollout), f"{type(self.hooks).__name__}.add"
        contents, added = self.contents_of(replay, source), vars(replay)["_added"]
        # Each row is linked to the one before it in its environment, so steps can be neither dropped nor added.
        if [len(indices) for indices, _ in added] != [2 * rollout.reward.size]:
            raise UsageError(
                f"{source} must return the result of one call of super().add, with all of the rollout's steps. "
                "To leave some out or make more of them, override draw or read."
            )
        ((indices, observations),) = added
        return contents, indices, observations


def _form(state: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.typeof(leaf).update(weak_type=False).str_short().partition("{")[0], state)


def _register(kind: type[Replay]) -> None:
    jax.tree_util.register_pytree_node(
        kind,
        lambda replay: ((vars(replay)["_contents"],), vars(replay)["_binding"]),
        lambda binding, children: binding.bind(*children),
    )


_register(Replay)
