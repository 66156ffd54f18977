"""A trained policy, loaded for use."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from traxel._xla.numpy_program import Quickest
from traxel.errors import UsageError
from traxel.export.exportable import Exportable
from traxel.inference.run_kinds import refuse_custom
from traxel.inference.trained import Trained, as_array
from traxel.models.model import Tree
from traxel.rl import masks
from traxel.rl.batches import action_at, as_batch, blank_observations, check_choices, finite_rows, to_space_type
from traxel.rl.envs.host import wrappers
from traxel.rl.envs.registry import as_group
from traxel.rl.evaluation import playing, recording
from traxel.rl.evaluation.wrapper_statistics import check_can_normalize, statistics_of
from traxel.rl.given_masks import as_mask_batch, own_masks
from traxel.rl.networks.kinds import rebuild_network
from traxel.rl.replay.transitions import take
from traxel.rl.spaces import OBSERVATION, describe_space
from traxel.seeds import derive_key, draw_seed
from traxel.settings import checks, signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented, documented_methods
from traxel.settings.flat import flat_settings, typed_as
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.distributed.devices import as_key
from traxel.trainer.state import Learner

_check_temperature = checks.number(0)

_ARGUMENTS = """
Args:
  observation (array | pytree): One raw observation, or a batch of them.
  action_mask (array | None): The allowed actions, in any form that an environment may give; for a batch, stacked.
  temperature: The scale of the sampling noise; 0 is greedy. None means the policy's own.
  carry (pytree): The memory so far, from `initial_carry` or the last call. Outside a scan, None is the empty one.
  env (str | Callable | Env | None): The environment to play. None means the one that the run evaluated on.
"""


@documented_methods(_ARGUMENTS)
class Policy(Trained):
    """A trained policy, as `load_policy` returns it. Call it with a raw observation, or a batch, to get actions.

    A policy with memory keeps it between calls, for each row of the batch, until `reset`. One that was trained with
    `action_masks` needs an `action_mask` with every observation, unless that has a key of this name.

    Attributes:
      observation_space (Space): The space of the observations that it takes.
      action_space (Space): The space that its actions lie in.
      has_memory (bool): Whether it is recurrent or stacks frames, and so needs `reset` between episodes.
      takes_action_mask (bool): Whether it was trained with `action_masks`.
    """

    def __init__(
        self, checkpoint: Checkpoint, model: Any = None, temperature: float = 0.0, seed: int | None = None
    ) -> None:
        self._functions = rebuild_network(checkpoint.network_spec, model)
        self.observation_space = masks.unmasked_space(self._functions.observation_space)
        self.action_space = self._functions.action_space
        self.takes_action_mask = masks.is_masked(self._functions.observation_space)
        self._temperature = _check_temperature("temperature", temperature)
        self._seed = draw_seed() if seed is None else checks.check_natural("seed", seed)
        self._actor = self._functions.actor()
        self._carry_structure: Any = jax.tree.structure(self.initial_carry())
        self.has_memory = bool(jax.tree.leaves(self.initial_carry()))
        self._act_compiled, self._infer_compiled = jax.jit(self._act), jax.jit(self._functions.infer)
        self._draw_noise = jax.jit(lambda key, n: self._actor.draw_noise(as_key(key), (n,)), static_argnums=1)
        self._no_noise = np.zeros((1, *self._functions.distribution.noise_shape), np.float32)
        self._quickest = Quickest(self._act)
        self._act_on_one: Callable[..., Tree] | None = None
        self._carry: Tree = None
        self._n_draws = itertools.count()
        super().__init__(checkpoint, model, self._functions.init)

    @documented(_ARGUMENTS)
    def __call__(self, observation: Any, temperature: float | None = None, *, action_mask: Any = None) -> Any:
        """Returns an action in the environment's space, or a batch of them."""
        batch, is_single, n = self._checked_batch(observation, action_mask)
        temperature = self._temperature_or_own(temperature)
        noise = self._no_noise
        if temperature:
            key = derive_key(self._seed, "noise", next(self._n_draws))
            noise = np.float32(temperature) * np.asarray(self._draw_noise(key, n))
        network = self._current().network
        carry = self._carry_for(n, self._carry)
        if n == 1:
            self._act_on_one = self._act_on_one or self._quickest.bind(network, carry, batch, noise)
            actions, carry = self._act_on_one(carry, batch, noise)
        else:
            actions, carry = self._act_compiled(network, carry, batch, noise)
        self._carry = carry if self.has_memory else None
        return self._in_space(actions, is_single)

    def value(self, observation: Any, *, action_mask: Any = None) -> Any:
        """Returns the expected discounted return. The memory is read and not changed, so ask before acting."""
        batch, is_single, n = self._checked_batch(observation, action_mask)
        outputs, _ = self._infer_compiled(*self._network, self._carry_for(n, self._carry), batch)
        if "value" not in outputs:
            raise UsageError(f"{self.settings['trainer']} learns no value. Train with AWR to get one.")
        values = np.array(outputs["value"])
        return values[0] if is_single else values

    def reset(self, mask: Any = None) -> None:
        """Clears the memory. Call it between episodes.

        Args:
          mask (array | None): Clears only the rows of the batch where this is true.
        """
        if mask is None:
            self._carry = None
            return
        rows = np.atleast_1d(mask)
        n = len(rows) if self._carry is None else _n_rows(self._carry)
        if rows.dtype != bool or rows.shape != (n,):
            raise UsageError(f"The mask must be {n} booleans, one for each row, but is {rows.dtype}{list(rows.shape)}.")
        if self._carry is not None:
            self._carry = jax.device_get(self._actor.forget(self._carry, rows))  # type: ignore[arg-type]

    def initial_carry(self, n: int = 1) -> Tree:
        """Returns an empty memory, for `step` and `apply`.

        Args:
          n: The number of episodes, which is the size of the batch.
        """
        return self._actor.initial_carry(checks.check_count("n", n))

    def step(
        self,
        carry: Tree,
        observation: Any,
        key: PRNGKeyArray | None = None,
        temperature: float | None = None,
        *,
        action_mask: Any = None,
    ) -> tuple[Tree, Any]:
        """Returns the new carry and the action. It is the pure form of a call, fit for `jax.jit` and `jax.lax.scan`.

        Args:
          key (random key): The random key, which sampling needs.
        """
        batch, is_single, n = self._checked_batch(observation, action_mask, as_array)
        temperature = self._temperature_or_own(temperature)
        if bool(temperature) != (key is not None):
            raise UsageError("To sample, `step` needs both a key and a temperature above 0; to be greedy, neither.")
        if key is not None and not isinstance(key, jax.Array):
            raise UsageError(f"key must be a JAX key, such as jax.random.key(0), but is {key!r}.")
        noise = self._no_noise if key is None else temperature * self._actor.draw_noise(key, (n,))
        actions, carry = self._act_compiled(self._network, self._up_to_date(self._carry_for(n, carry)), batch, noise)
        return carry, self._in_space(actions, is_single)

    def apply(
        self, weights: Mapping[str, Any], observations: Any, carry: Tree = None, *, action_mask: Any = None
    ) -> dict[str, Any]:
        """Returns `action`, `action_parameters`, `value` and, with memory, `next_carry`. It is pure, for `jax.grad`.

        Args:
          weights: Arrays by name. Those that are left out keep their trained values.
          observations (array | pytree): A batch of raw observations.
        """
        batch, is_single, n = self._checked_batch(observations, action_mask, as_array)
        outputs = self._infer(self._as_tree(weights), self._carry_for(n, carry), batch)
        return {name: take(x, 0) if is_single and name != "next_carry" else x for name, x in outputs.items()}

    @typed_as(signatures.Policy_evaluate)
    @flat_settings
    def evaluate(
        self, env: Any = None, *, settings: playing.PlaySettings, video_settings: playing.VideoSettings
    ) -> playing.Score:
        """Plays whole episodes, and returns their `Score`. The policy's own memory and noise are left as they are."""
        env, settings = self._to_play(env, settings)
        learner = Learner(*self._network, ())
        return playing.play(self._functions, learner, self._checkpoint, env, settings, video_settings)

    @typed_as(signatures.Policy_record)
    @flat_settings
    def record(
        self, to: PathLike, env: Any = None, *, overwrite: bool = False, settings: playing.PlaySettings
    ) -> playing.Score:
        """Plays whole episodes, and writes them as a Minari dataset.

        Args:
          to: The dataset's folder.
          overwrite: Whether to replace a dataset that Traxel wrote there.
        """
        env, settings = self._to_play(env, settings)
        learner, path = Learner(*self._network, ()), checks.local_path("to", to)
        return recording.record_episodes(self._functions, learner, self._checkpoint, env, settings, path, overwrite)

    def sync_normalization(self, env: Any) -> None:
        """Sets an environment's `NormalizeObservation` and `NormalizeReward` to training's statistics, for good.

        Call it before playing in a loop of your own. `evaluate` and `record` need no such call.

        Args:
          env (Env): A Gymnasium environment with those wrappers.
        """
        group, statistics = as_group(env), statistics_of(self._checkpoint)
        if not statistics:
            raise UsageError(
                "The run saved no statistics of a NormalizeObservation or NormalizeReward. Leave this out."
            )
        check_can_normalize(group, "The environment", statistics)
        group.set_statistics(dict.fromkeys(group.get_statistics(), wrappers.frozen(statistics)))

    def _exportable(self) -> Exportable:
        exportable, statistics = super()._exportable(), statistics_of(self._checkpoint)
        own = {"observation_space": describe_space(self.observation_space)}
        own |= {"wrapper_statistics": statistics} if statistics else {}
        return dataclasses.replace(exportable, metadata={**exportable.metadata, **own})

    def _flat(self, trees: Mapping[str, Tree]) -> dict[str, Any]:
        """A history of masked observations has the reserved keys, which are no names for users."""
        named = super()._flat(trees).items()
        return {name.replace(f"_{OBSERVATION}", "").replace(masks.MASK, masks.KEY): leaf for name, leaf in named}

    def _load(self, snapshot: Checkpoint) -> None:
        super()._load(snapshot)
        self._act_on_one = None

    def _start_from(self, snapshot: Checkpoint) -> None:
        super()._start_from(snapshot)
        self._carry, self._n_draws = None, itertools.count()

    def _up_to_date(self, carry: Tree) -> Tree:
        """Returns a caller's carry as the present weights would have left it. These never change."""
        return carry

    def _to_play(self, env: Any, settings: playing.PlaySettings) -> tuple[Any, playing.PlaySettings]:
        """Fills in the defaults that the checkpoint does not hold."""
        return env, dataclasses.replace(settings, temperature=self._temperature_or_own(settings.temperature))

    def _act(self, network: tuple[Tree, Tree], carry: Tree, observations: Tree, noise: Tree) -> tuple[Tree, Tree]:
        action, carry = self._actor.act(*network, carry, observations, noise)
        return action.in_space, carry

    def _temperature_or_own(self, temperature: float | None) -> float:
        return self._temperature if temperature is None else _check_temperature("temperature", temperature)

    def _checked_batch(
        self, observation: Any, mask: Any, to_array: Callable[[Any], Any] = np.asarray
    ) -> tuple[Tree, bool, int]:
        """Returns what the network takes, whether that was one observation alone, and how many there are."""
        batch, is_single = as_batch(self.observation_space, observation, to_array)
        leaves = jax.tree_util.tree_leaves(batch)
        if all(isinstance(leaf, np.ndarray) for leaf in leaves):
            check_choices(self.observation_space, batch)
            if not all(np.isfinite(leaf).all() for leaf in leaves):
                row = finite_rows(self.observation_space, batch).argmin()
                raise UsageError(f"Observation {row} holds a value that is not finite. Fix or bound it first.")
        n = leaves[0].shape[0]
        if self.takes_action_mask:
            given = own_masks(observation) if mask is None else mask
            batch = masks.join(batch, self._checked_masks(given, is_single, n))
        elif mask is not None:
            raise UsageError(
                "The policy was trained without masks, and would ignore action_mask. Leave it out, or train with "
                "action_masks=True."
            )
        return batch, is_single, n

    def _checked_masks(self, given: Any, is_single: bool, n: int) -> Any:
        if given is None:
            raise UsageError(
                "The policy was trained with action_masks, so it needs the environment's mask with each observation, "
                "as in policy(observation, action_mask=info['action_mask'])."
            )
        batch = as_mask_batch(self.action_space, [given] if is_single else given, n)
        if isinstance(batch, np.ndarray) and (is_empty := masks.allows_nothing(self.action_space, batch)).any():
            raise UsageError(
                f"The action mask of observation {is_empty.any(axis=1).argmax()} allows nothing. "
                "Allow at least one option of every choice."
            )
        return batch

    def _carry_for(self, n: int, carry: Tree) -> Tree:
        if not self.has_memory:
            return ()
        if carry is None:
            return self.initial_carry(n)
        if jax.tree_util.tree_structure(carry) != self._carry_structure:
            raise UsageError("The carry must be None, or come from `initial_carry` or an earlier `step`.")
        if _n_rows(carry) != n:
            raise UsageError(
                f"The policy remembers {_n_rows(carry)} episodes, but got {n} observations. "
                "Give one for each, or start afresh with reset()."
            )
        return carry

    def _in_space(self, actions: Any, is_single: bool) -> Any:
        if not isinstance(jax.tree_util.tree_leaves(actions)[0], jax.core.Tracer):
            actions = to_space_type(self.action_space, actions)
        return action_at(self.action_space, actions, 0) if is_single else actions

    def _example_inputs(self) -> dict[str, Tree]:
        mask = {"action_mask": np.ones((1, masks.n_options(self.action_space)), bool)} if self.takes_action_mask else {}
        return {"observation": blank_observations(self.observation_space, 1), **mask, "carry": self.initial_carry()}

    def _outputs(self, weights: Tree, **inputs: Tree) -> dict[str, Tree]:
        batch = inputs["observation"]
        if self.takes_action_mask:
            batch = masks.join(batch, inputs["action_mask"].astype(np.uint8))
        return self._infer(weights, inputs["carry"], batch)

    def _infer(self, weights: Tree, carry: Tree, batch: Tree) -> dict[str, Tree]:
        outputs, carry = self._functions.infer(weights, self._state, carry, batch)
        return outputs | ({"next_carry": carry} if self.has_memory else {})


def load_policy(
    path: PathLike, model: Any = None, *, step: int | str = "latest", temperature: float = 0.0, seed: int | None = None
) -> Policy:
    """Returns a run's policy. It needs no gin file or environment, and writes nothing.

    Args:
      path: A run's folder, a snapshot, a folder of snapshots, a kept checkpoint, or a `model.pkl`.
      model (module | type | None): The source of your own body, or of your subclass of `PolicyAndValue`, to use in
        place of the export that the run stored.
      step: Which weights to load: 'latest', 'best', or a step that has a checkpoint or a snapshot. 'best' is the
        checkpoint of `checkpoint_highest` or `checkpoint_lowest`; with both, say 'highest' or 'lowest'. With neither,
        it is the weights that had the best evaluation.
      temperature: The scale of the sampling noise. 0 is greedy and deterministic, and 1 samples as PPO and AWR do in
        training.
      seed: The seed for sampling. None draws one.
    """
    checkpoint = find_weights(path, step)
    refuse_custom(checkpoint, path)
    if checkpoint.network_spec["kind"] != "policy":
        raise UsageError(f"{path} holds a supervised model. Open it with traxel.load_model.")
    return Policy(checkpoint.with_reading(path=checks.path_or_url("The run", path).resolve()), model, temperature, seed)


def _n_rows(tree: Tree) -> int:
    return jax.tree_util.tree_leaves(tree)[0].shape[0]
