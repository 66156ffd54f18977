"""The policy of a trainer, which follows its training."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from traxel.errors import UsageError
from traxel.inference.trained import Loaded
from traxel.models.model import Tree
from traxel.rl.envs.host.group import EnvGroup
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.envs.registry import EnvSettings, is_ready_made, is_same_env, open_env
from traxel.rl.evaluation.playing import PlaySettings
from traxel.rl.networks.base import PolicyNetwork
from traxel.rl.policy import Policy
from traxel.seeds import derive_seed
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.state import Learner


class Training(NamedTuple):
    """What a policy sees of its trainer.

    Attributes:
      position: Returns the learner and the wrappers' statistics, each a new object when it changes, and the step.
      snapshot: Returns a copy of the present weights, with all else that inference needs.
      eval_env, eval_env_kwargs: What the trainer evaluates on, or would.
      envs_in_use: Returns the environments that training steps, and all that the trainer has open.
    """

    position: Callable[[], tuple[Learner, Statistics, int]]
    snapshot: Callable[[], Checkpoint]
    eval_env: Any
    eval_env_kwargs: dict[str, Any] | None
    envs_in_use: Callable[[], tuple[list[EnvGroup], list[EnvGroup]]]


class LivePolicy(Policy):
    """Copies the trainer's weights at its first use after they have changed, since the next update reuses their memory.

    Its memory of the episode and its noise go on across such a change. `with_weights` gives a copy that stays as it is.
    """

    def __init__(self, network: PolicyNetwork, training: Training) -> None:
        self._training, self._follows_training = training, True
        self._position = training.position()
        with jax.core.eval_context():  # The caller may be inside `jax.jit`, whose tracers must not be kept.
            snapshot = self._snapshot()
            super().__init__(snapshot, network, seed=derive_seed(snapshot.settings["random_seed"], "policy"))
        self._refresh = self._actor.refresh and jax.jit(self._actor.refresh)

    def _current(self) -> Loaded:
        if self._follows_training:
            now, before = self._training.position(), self._position
            if now[0] is not before[0] or now[1] is not before[1] or now[2] != before[2]:
                with jax.core.eval_context():
                    self._load(self._snapshot())
                    self._position = now
                    if self._carry is not None:
                        self._carry = self._up_to_date(self._carry)
        return self._loaded

    def _snapshot(self) -> Checkpoint:
        learner, _, _ = self._training.position()
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(learner.weights)):
            raise UsageError(
                "The trainer is in mid-epoch, or failed there, and an update has reused its weights' memory. Between "
                "epochs, take a copy with policy.with_weights({}); after a failure, use load_policy on the run."
            )
        return self._training.snapshot()

    def _start_from(self, snapshot: Checkpoint) -> None:
        self._follows_training = False
        super()._start_from(snapshot)

    def _up_to_date(self, carry: Tree) -> Tree:
        return self._refresh(*self._network, carry) if self._refresh and self._follows_training else carry

    def _to_play(self, env: Any, settings: PlaySettings) -> tuple[Any, PlaySettings]:
        if env is None or is_same_env(env, self._training.eval_env):
            env, kwargs = self._training.eval_env, (self._training.eval_env_kwargs or {}) | (settings.env_kwargs or {})
            settings = dataclasses.replace(settings, env_kwargs=kwargs or None)
        if env is None:
            raise UsageError("The trainer has no environment, since its dataset names none. Pass one as `env`.")
        self._check_is_free(env, settings)
        return super()._to_play(env, settings)

    def _check_is_free(self, env: Any, settings: PlaySettings) -> None:
        """Playing would cut training's episodes short, and closes whatever a factory has returned."""
        stepped, held = self._training.envs_in_use()
        if isinstance(env, str) or not held:
            return
        opened = open_env(env, EnvSettings(env_kwargs=settings.env_kwargs), default_n_envs=1)
        if not isinstance(opened, EnvGroup):
            return
        if any(opened.identities & group.identities for group in (stepped if is_ready_made(env) else held)):
            raise UsageError(
                "The policy would play the very environment that the trainer is using. Pass another as `env`, "
                "or a function that returns a new one each time."
            )
        opened.close()
