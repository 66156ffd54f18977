"""A policy network, composed of an encoder, bodies, a memory and heads."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from traxel import capture
from traxel.errors import UsageError
from traxel.inference.network_specs import spec_of
from traxel.models import MLP
from traxel.models.adapters import as_model, instantiate
from traxel.models.mlp import flatten_features
from traxel.models.model import Model, Tree
from traxel.rl import masks, spaces
from traxel.rl.batches import blank_observations
from traxel.rl.networks.bodies import default_body, fit_body
from traxel.rl.networks.distributions import Distribution, distribution_for
from traxel.rl.networks.exported import export_policy
from traxel.rl.networks.features import Allowed, masked
from traxel.rl.networks.heads import INPUTS, Features, Head
from traxel.rl.networks.recurrent import LAYERS, Carry, Hidden, RecurrentLayer
from traxel.rl.networks.step_memory import StepHistory
from traxel.rl.types import Action, Actor, Rollout, in_a_row
from traxel.settings import checks
from traxel.settings.checks import Flag, OptionalCount, Settings
from traxel.settings.documentation import documented_methods
from traxel.settings.memory import check_fits_in_memory

_DEFAULT_MEMORY_SIZE = 64

STOCK_KINDS: dict[str, type["PolicyNetwork"]] = {}
"""Each of Traxel's own classes that names a `kind` enters itself."""

NETWORK_ARGUMENTS = """
Args:
  observation_space: The problem's observation space.
  action_space: The problem's action space.
  body: The problem's `body`: the user's settings of the network.
  weights (pytree): The network's weights, by tower and head.
  state (pytree): The model state, such as observation statistics.
  windows (pytree): A batch of observations, each stacked with those before it, as `in_windows` or a `Batch` has them.
  key (random key): With a key, the network runs in training mode: with dropout, and with the batch's own statistics.
  features: Each tower's output, as `features` returns it.
  allowed: The action mask, or None.
"""


@dataclasses.dataclass(frozen=True)
class BodySettings(Settings):
    """The network.

    Attributes:
      model (module | Callable | None): The network's body, which maps observations to features; Traxel adds the heads.
        Any Flax or Equinox module, `(init, apply)` pair or function that returns one will do. None chooses by the
        observation space: a CNN for images, and otherwise a 64x64 tanh MLP, or a 256x256 ReLU one in SAC, TD3,
        IQL and MBPO.
      normalize_observations: Standardizes each feature by its running mean and variance, and clips it to ±10. The
        statistics are saved with the policy.
      len_history_for_policy: Frame stacking: above 1, the body sees this many of the latest observations on a new axis
        1, oldest first. None means 1, or a `FrameStackMLP`'s `n_frames`. For a `SerializedPolicy` it is the most steps
        that it sees.
      init_policy_from_world_model_output_dir: A world model's run. A new policy's body starts from the model's torso,
        and `n_imagined_steps` are played inside it.
      world_model_towers: Which bodies start from the world model's torso: 'both', 'policy' or 'value'. 'none' takes
        only its architecture and ranges.
      freeze_world_model_towers: Whether the bodies that were copied from the world model stay fixed in training.
      memory: Makes the policy recurrent, with a 'gru' or 'lstm' layer after each body. Only PPO takes it.
      memory_size: The units of the recurrent layer. None means 64.
    """

    model: Any = None
    normalize_observations: Flag = False
    len_history_for_policy: OptionalCount = None
    init_policy_from_world_model_output_dir: checks.OptionalPlace = None
    world_model_towers: Annotated[str, checks.one_of(["both", "policy", "value", "none"])] = "both"
    freeze_world_model_towers: Flag = False
    memory: Annotated[str | None, checks.optional(checks.one_of(LAYERS))] = None
    memory_size: OptionalCount = None


class Outputs(NamedTuple):
    """`parameters` are those of the distribution over actions. `value` is None in a network without one."""

    parameters: Float[Array, "batch parameters"]
    value: Any
    model_state: Tree


class Unrolled(NamedTuple):
    """`Outputs` as [time, env, ...], and the carry after each step, which an episode's end has not yet cleared."""

    parameters: Float[Array, "time env parameters"]
    value: Any
    model_state: Tree
    carries: Tree


@documented_methods(NETWORK_ARGUMENTS)
class PolicyNetwork:
    """Pure functions over weights that are named after the `towers` and the `heads`.

    The `history` makes windows of observations, the `encoder` turns those into inputs, each tower's body turns those
    into features, a `memory` may add what it recalls, and the heads read the result. A subclass adds heads, and may
    combine them in `read_out`.
    The model state's `value_scale` turns the network's value into units of the environment's reward.

    Attributes:
      kind: What a checkpoint calls the class.
      arguments: Those of the constructor, beside the spaces and the body, that shape the weights or the outputs.
      towers: The names of the copies of the body. The first is the policy's.
      heads: By the name of their weights. `policy_head` gives the distribution's parameters.
      split_batch: Spreads a batch of training over the devices. The trainer sets it.
    """

    kind: ClassVar[str] = "own"
    default_body: ClassVar[Any] = MLP((64, 64), "tanh", out_activation=True, kernel_init="orthogonal")
    towers: tuple[str, ...] = ("torso",)
    arguments: Mapping[str, Any] = {}

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls) and cls.__module__.startswith("traxel."):
            STOCK_KINDS[cls.kind] = cls
        if cls.apply is not PolicyNetwork.apply:
            cls.apply = _masking(cls.apply)  # type: ignore[method-assign]

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        body: BodySettings,
        distribution: Distribution | None = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.distribution = distribution or distribution_for(action_space, masks.is_masked(observation_space))
        given = body.model
        module = default_body(observation_space, self.default_body) if given is None else instantiate("model", given)
        module, self.history, self.encoder = fit_body(
            module, (observation_space, action_space), self.distribution, body
        )
        self.heads: dict[str, Head] = {}
        self.memory = self._choose_memory(body)
        self.settings = dataclasses.replace(
            body,
            model=module,
            len_history_for_policy=self.history.length,
            memory_size=self.memory.size if self.memory else None,
        )
        self.split_batch: Callable[[Tree], Tree] = lambda batch: batch
        self._body: Model = as_model(module)

    @property
    def seeded_towers(self) -> tuple[str, ...]:
        """Those that start from a world model."""
        choice = self.settings.world_model_towers
        if choice in ("policy", "value") and len(self.towers) == 1:
            raise UsageError(
                f"world_model_towers is {choice!r}, but this network has one body for all. Set it to 'both'."
            )
        towers = {"both": self.towers, "policy": self.towers[:1], "value": self.towers[1:], "none": ()}[choice]
        return towers if self.settings.init_policy_from_world_model_output_dir else ()

    @property
    def frozen_towers(self) -> tuple[str, ...]:
        return self.seeded_towers if self.settings.freeze_world_model_towers else ()

    @property
    def is_stock(self) -> bool:
        """A user's subclass may compute anything."""
        return STOCK_KINDS.get(self.kind) is type(self)

    def spec(self) -> dict[str, Any]:
        body = spec_of(self.settings.model, jax.eval_shape(self._blank_inputs))
        return {
            "kind": "policy",
            "observation_space": spaces.describe_space(self.observation_space),
            "action_space": spaces.describe_space(self.action_space),
            "network": body if self.is_stock else export_policy(self) | {"subclass": type(self).__name__, "body": body},
            "normalize_observations": self.settings.normalize_observations,
            "len_history_for_policy": self.history.length,
            "heads": {"kind": self.kind, **self.arguments},
            **({"memory": self.settings.memory, "memory_size": self.memory.size} if self.memory else {}),
        }

    def init(self, key: PRNGKeyArray) -> tuple[Tree, Tree]:
        """Returns a new network's weights and model state.

        Args:
          key (random key): The random key that chooses the weights.
        """
        n_head_keys = max(len(self.heads), 2)
        inputs, keys = self._blank_inputs(), jax.random.split(key, n_head_keys + len(self.towers))
        weights: dict[str, Tree] = {}
        state: dict[str, Tree] = {"value_scale": jnp.ones((), jnp.float32)}
        for tower, tower_key in zip(self.towers, keys[n_head_keys:], strict=True):
            weights[tower], state[tower] = self._body.init(tower_key, inputs)
        features = jax.eval_shape(lambda: self._run_bodies(weights, state, inputs, None)[0])
        widths = {tower: each.shape[1] for tower, each in features.items()}
        if self.memory:
            for tower, tower_key in zip(self.towers, keys[n_head_keys:], strict=True):
                weights[_memory_of(tower)] = self.memory.init(jax.random.fold_in(tower_key, 1), widths[tower])
                widths[tower] += self.memory.size
        for (name, head), head_key in zip(self.heads.items(), keys, strict=False):
            weights[name] = head.init(head_key, widths[head.tower])
        return weights, state | self.encoder.init()

    def check_batch_fits(self, name: str, n: int, weights: Tree = ()) -> None:
        """Refuses a setting that sends more observations through the body at once than memory holds.

        Args:
          name: The setting, for the error's message.
          n: How many observations it sends.
          weights (pytree): The weights, or their shapes. With them, the outputs of the widest layer count too.
        """
        observation = blank_observations(self.observation_space, 1)
        widest = max((leaf.shape[-1] for leaf in jax.tree.leaves(weights) if leaf.ndim > 1), default=0)
        n_bytes = self.history.length * sum(leaf.nbytes for leaf in jax.tree.leaves(observation)) + 4 * widest
        check_fits_in_memory(f"A batch of {name} = {n:,}", n * n_bytes, f"Lower {name}.")

    def in_windows(self, rollout: Rollout) -> Rollout:
        """Returns a rollout with each observation stacked with those before it, as `apply` takes them.

        Args:
          rollout: The rollout that `learn` was given.
        """
        self._require_no_memory()
        return self.history.in_windows(rollout._replace(collected_by=()))._replace(carry=())

    def observe(self, state: Tree, observations: Tree) -> Tree:
        """Returns the model state, with observations added to the statistics of `normalize_observations`.

        Args:
          observations (pytree): A batch of raw observations.
        """
        return self.encoder.observe(state, observations)

    def features(
        self, weights: Tree, state: Tree, windows: Tree, key: PRNGKeyArray | None = None
    ) -> tuple[dict[str, Features], Tree]:
        """Returns each tower's features, and the model state. It leaves out a tower that `weights` lacks."""
        self._require_no_memory()
        return self._body_features(weights, state, windows, key)

    def head(self, name: str, weights: Tree, features: Mapping[str, Features], *inputs: Any) -> Any:
        """Returns one head's output.

        Args:
          name: The head's key in `self.heads`.
          *inputs (array): Whatever else the head takes, such as a critic's action.
        """
        head = self.heads[name]
        return head.apply(weights[name], features[head.tower], *inputs)

    def read_out(self, weights: Tree, features: Mapping[str, Features], allowed: Allowed) -> tuple[Array, Array | None]:
        """Returns the distribution's parameters, which are masked afterwards, and the value."""
        return self.head("policy_head", weights, features), None

    def apply(self, weights: Tree, state: Tree, windows: Tree, key: PRNGKeyArray | None = None) -> Outputs:
        """Returns the distribution's parameters, the value and the new model state. Unused outputs cost nothing."""
        features, new_state = self.features(weights, state, windows, key)
        return Outputs(*self._read_out_masked(weights, features, windows), new_state)

    def unroll(
        self,
        weights: Tree,
        state: Tree,
        carry: Tree,
        observations: Tree,
        resets: Bool[Array, "time env"],
        key: PRNGKeyArray | None = None,
    ) -> Unrolled:
        """Runs the network through time, as a recurrent one needs. Returns what `apply` does, and each step's carry.

        Args:
          carry (pytree): The memory before the first step.
          observations (pytree): Raw observations, as [time, env, ...].
          resets: True where an observation starts an episode. The memory is cleared there.
        """
        windows, carries = self.history.unroll(carry.history if self.memory else carry, observations, resets)
        windows = in_a_row(windows)
        if self.memory:
            features, new_state = self._body_features(weights, state, windows, key)
            hidden = {
                tower: self.memory.unroll(weights[_memory_of(tower)], carry.hidden[tower], features[tower], resets)
                for tower in self.towers
            }
            outputs, carries = self._recall(weights, windows, features, in_a_row(hidden)), Carry(carries, hidden)
        else:
            parameters, value, new_state = self.apply(weights, state, windows, key)
            outputs = parameters, value
        parameters, value = jax.tree.map(lambda leaf: leaf.reshape(*resets.shape, *leaf.shape[1:]), outputs)
        return Unrolled(parameters, value, new_state, carries)

    def actor(self) -> Actor:
        """Returns the `Actor` that samples from this network, for an `Algorithm`."""
        if isinstance(self.history, StepHistory) and self.is_stock:  # The cache goes round `apply`.
            return self._actor_with_cache(self.history)

        def act(weights: Tree, state: Tree, carry: Tree, observations: Tree, noise: Array) -> tuple[Action, Tree]:
            parameters, _, carry = self._step(weights, state, carry, observations)
            sample = self.distribution.sample(parameters, noise)
            if isinstance(self.history, StepHistory):
                carry = carry._replace(last_sample=sample)
            return Action(sample, self.distribution.to_action(sample)), carry

        return Actor(act, self.distribution.draw_noise, self._initial_carry)

    def infer(self, weights: Tree, state: Tree, carry: Tree, observations: Tree) -> tuple[dict[str, Array], Tree]:
        """Returns what a user gets from a trained policy, by name, and the carry."""
        parameters, value, new_carry = self._step(weights, state, carry, observations)
        outputs = {"action": self.distribution.greedy_action(parameters), "action_parameters": parameters}
        if not self.is_stock:  # It may have an actor of its own.
            no_noise = jnp.zeros((parameters.shape[0], *self.distribution.noise_shape), jnp.float32)
            (_, outputs["action"]), new_carry = self.actor().act(weights, state, carry, observations, no_noise)
        elif isinstance(self.history, StepHistory):
            sample = self.distribution.greedy_sample(parameters)
            new_carry = self.history.refreshed(_torso_variables(weights, state), new_carry._replace(last_sample=sample))
        return outputs | ({} if value is None else {"value": value * state["value_scale"]}), new_carry

    def _choose_memory(self, body: BodySettings) -> RecurrentLayer | None:
        if body.memory is None:
            if body.memory_size:
                raise UsageError("memory_size would be ignored, because memory is None. Set that to 'gru' or 'lstm'.")
            return None
        if isinstance(self.history, StepHistory):
            raise UsageError("A SerializedPolicy has a memory of its own. Leave memory out, or use another model.")
        if type(self).apply is not PolicyNetwork.apply:
            raise UsageError(
                f"With memory, {type(self).__name__}.apply would never be called. Override read_out in its place."
            )
        return LAYERS[body.memory](body.memory_size or _DEFAULT_MEMORY_SIZE)

    def _require_no_memory(self) -> None:
        if self.memory:
            raise UsageError(
                "memory is for PPO, which learns through time, and this trainer learns from single steps. Leave it "
                "out; len_history_for_policy shows any policy its latest observations. In an algorithm of your own, "
                "call the network's unroll."
            )

    def _initial_carry(self, n_envs: int) -> Tree:
        carry = self.history.initial_carry(n_envs)
        if not self.memory:
            return carry
        return Carry(carry, {tower: self.memory.initial_hidden(n_envs) for tower in self.towers})

    def _step(self, weights: Tree, state: Tree, carry: Tree, observations: Tree) -> tuple[Array, Array | None, Tree]:
        """One step of `unroll`, with no loop, so that it can be run in NumPy and exported."""
        if not self.memory:
            windows, carry = self.history.look(carry, observations)
            parameters, value, _ = self.apply(weights, state, windows)
            return parameters, value, carry
        windows, seen = self.history.look(carry.history, observations)
        features, _ = self._body_features(weights, state, windows, None)
        hidden = {
            tower: self.memory.step(weights[_memory_of(tower)], carry.hidden[tower], features[tower])
            for tower in self.towers
        }
        return *self._recall(weights, windows, features, hidden), Carry(seen, hidden)

    def _recall(
        self, weights: Tree, windows: Tree, features: Mapping[str, Features], hidden: Mapping[str, Hidden]
    ) -> tuple[Array, Array | None]:
        """The heads read the body's features beside the memory, which thus need hold nothing of the present."""
        joined = {tower: jnp.concatenate([features[tower], hidden[tower]["output"]], axis=1) for tower in hidden}
        return self._read_out_masked(weights, {**features, **joined}, windows)

    def _read_out_masked(
        self, weights: Tree, features: Mapping[str, Features], windows: Tree
    ) -> tuple[Array, Array | None]:
        allowed = self.encoder.allowed(windows)
        parameters, value = self.read_out(weights, features, allowed)
        return masked(parameters, allowed), value

    def _actor_with_cache(self, history: StepHistory) -> Actor:
        def act(weights: Tree, state: Tree, carry: Tree, observations: Tree, noise: Array) -> tuple[Action, Tree]:
            features, carry = history.read(_torso_variables(weights, state), carry, observations)
            sample = self.distribution.sample(self.head("policy_head", weights, {"torso": features}), noise)
            return Action(sample, self.distribution.to_action(sample)), carry._replace(last_sample=sample)

        def refresh(weights: Tree, state: Tree, carry: Tree) -> Tree:
            return history.refreshed(_torso_variables(weights, state), carry)

        return Actor(act, self.distribution.draw_noise, history.initial_carry, refresh=refresh)

    def _blank_inputs(self) -> Tree:
        windows, _ = self.history.look(self.history.initial_carry(1), blank_observations(self.observation_space, 1))
        return self.encoder.encode({}, windows)

    def _body_features(
        self, weights: Tree, state: Tree, windows: Tree, key: PRNGKeyArray | None
    ) -> tuple[dict[str, Features], Tree]:
        inputs = self.encoder.encode(state, windows if key is None else self.split_batch(windows))
        return self._run_bodies(weights, state, inputs, key)

    def _run_bodies(
        self, weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray | None
    ) -> tuple[dict[str, Features], Tree]:
        features, new_state = {}, dict(state)
        if any(head.tower == INPUTS for head in self.heads.values()):
            features[INPUTS] = flatten_features(inputs).astype(jnp.float32)
        for index, tower in enumerate(self.towers):
            if tower in weights:
                tower_key = jax.random.key(0) if key is None else jax.random.fold_in(key, index)
                with capture.under(tower):
                    outputs, new_state[tower] = self._body.apply(
                        weights[tower], state[tower], inputs, tower_key, key is not None
                    )
                features[tower] = flatten_features(outputs).astype(jnp.float32)
        return features, new_state


def _masking(apply: Callable[..., Outputs]) -> Any:
    """Masks the result of a subclass's `apply`, which may have squashed or negated what its base had masked."""

    @functools.wraps(apply)
    def masking(self: PolicyNetwork, *arguments: Any, **options: Any) -> Outputs:
        outputs = apply(self, *arguments, **options)
        if not masks.is_masked(self.observation_space):
            return outputs
        windows = arguments[2] if len(arguments) > 2 else options["windows"]
        return Outputs(masked(outputs[0], self.encoder.allowed(windows)), *outputs[1:])

    return masking


def _memory_of(tower: str) -> str:
    return f"{tower}_memory"


def _torso_variables(weights: Tree, state: Tree) -> Tree:
    return {"params": weights["torso"], **state["torso"]}
