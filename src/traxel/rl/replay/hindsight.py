"""Hindsight experience replay (Andrychowicz et al., 2017): learning from the goals that episodes happened to reach."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.models.model import Tree
from traxel.rl import masks
from traxel.rl.replay.ring import Indices, NStepTransitions, ReplayState, Ring
from traxel.rl.replay.settings import ReplaySpec
from traxel.rl.spaces import Space

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
MOST_STEPS_TO_GOAL = 1000

RewardOfGoals = Callable[[Tree, Tree], Array]


@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Relabels a share of what a ring buffer gives. What the buffer holds stays as it was collected."""

    ring: Ring
    spec: ReplaySpec
    observation_space: Space
    reward: RewardOfGoals

    def relabelled(
        self, replay: ReplayState, indices: Indices, steps: NStepTransitions, key: PRNGKeyArray
    ) -> NStepTransitions:
        """The new goal replaces the old in both observations, and the reward follows. A termination stays."""
        chance, place = jax.random.uniform(key, (2, len(indices)), jnp.float32)
        is_chosen = steps.is_whole & (chance * (self.spec.n_sampled_goals + 1) >= 1)
        goal = self._achieved_at(replay, self._goal_rows(replay, indices, place))

        def with_goal(windows: Tree) -> Tree:
            return self._changing_goal(windows, lambda own: jax.tree.map(choose, goal, own[DESIRED]))

        def choose(new: Array, old: Array) -> Array:
            new = jnp.expand_dims(new, range(1, 1 + old.ndim - new.ndim))  # One goal for a whole window.
            return jnp.where(jnp.expand_dims(is_chosen, range(1, old.ndim)), new.astype(old.dtype), old)

        return steps._replace(
            observation=with_goal(steps.observation),
            next_observation=with_goal(steps.next_observation),
            reward=choose(self._discounted_rewards(replay, indices, goal), steps.reward),
        )

    def observing_goals(self, observe: Callable[[Tree, Tree], Tree]) -> Callable[[Tree, Tree], Tree]:
        """Statistics of the desired goals alone would not suit the achieved ones that take their place."""
        return lambda state, observations: observe(
            observe(state, observations), self._changing_goal(observations, lambda own: own[ACHIEVED])
        )

    def _goal_rows(self, replay: ReplayState, indices: Indices, place: Array) -> Indices:
        """`place` is uniform from 0 to 1."""

        def following(rows: Indices) -> Indices:
            return self.ring.following(replay, rows)

        if self.spec.hindsight == "episode":
            first, _ = _walk(lambda rows: self.ring.previous(replay, rows), indices, MOST_STEPS_TO_GOAL)
            indices = following(first)  # An episode's first row is not one that a step has reached.
        last, n_steps = _walk(following, indices, MOST_STEPS_TO_GOAL)
        if self.spec.hindsight == "final":
            return last
        return _walk(following, indices, (place * (n_steps + 1)).astype(jnp.int32))[0]

    def _discounted_rewards(self, replay: ReplayState, indices: Indices, goal: Tree) -> Float[Array, " batch"]:
        n_steps, chain = self.spec.n_step_return, [indices]
        for _ in range(n_steps - 1):
            chain.append(self.ring.following(replay, chain[-1]))
        rows, goals = jnp.stack(chain), jax.tree.map(lambda leaf: jnp.concatenate([leaf] * n_steps), goal)
        rewards = self.reward(self._achieved_at(replay, rows.ravel()), goals).reshape(rows.shape)
        is_in_episode = jnp.diff(rows, axis=0, prepend=-1) != 0
        return jnp.where(is_in_episode, rewards * self.spec.gamma ** jnp.arange(n_steps)[:, None], 0).sum(axis=0)

    def _achieved_at(self, replay: ReplayState, rows: Indices) -> Tree:
        return masks.split(self.observation_space, self.ring.observations_at(replay, rows))[0][ACHIEVED]

    def _changing_goal(self, observations: Tree, new_goal: Callable[[Tree], Tree]) -> Tree:
        own, mask = masks.split(self.observation_space, observations)
        changed = own | {DESIRED: new_goal(own)}
        return changed if mask is None else masks.join(changed, mask)


def _walk(step: Callable[[Indices], Indices], start: Indices, most: Array | int) -> tuple[Indices, Indices]:
    """Goes on from each row until `step` stays in place, or for `most` steps. Also returns how many it took."""

    def advance(carried: tuple[Indices, Indices, Array]) -> tuple[Indices, Indices, Array]:
        rows, n_steps, _ = carried
        reached = jnp.where(n_steps < most, step(rows), rows)
        return reached, n_steps + (reached != rows), (reached != rows).any()

    rows, n_steps, _ = jax.lax.while_loop(lambda carried: carried[2], advance, (start, 0 * start, jnp.bool_(True)))
    return rows, n_steps
