"""What every policy network does: it encodes, normalizes and remembers observations, runs a body, and acts."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from traxel.errors import UsageError
from traxel.inference.network_specs import spec_of
from traxel.models import MLP, FrameStackMLP, NatureCNN, ScaledMLP, SerializedPolicy
from traxel.models.adapters import as_model, instantiate
from traxel.models.mlp import flatten_features
from traxel.models.model import Model, Tree
from traxel.rl import spaces
from traxel.rl.batches import blank_observations
from traxel.rl.networks.distributions import distribution_for
from traxel.rl.networks.exported import export_policy
from traxel.rl.networks.features import encode_observations
from traxel.rl.networks.memory import ObservationHistory
from traxel.rl.networks.normalization import Moments
from traxel.rl.networks.step_memory import StepHistory
from traxel.rl.networks.world_bodies import suited_body
from traxel.rl.types import Action, Actor, Rollout
from traxel.settings import checks
from traxel.settings.checks import Flag, OptionalCount, Settings
from traxel.settings.memory import check_fits_in_memory

Features = Float[Array, "batch width"]

_DEFAULT_SERIALIZED_WINDOW = 4
_LEAST_IMAGE_SIDE = 36  # What the default NatureCNN's kernels need.


@dataclasses.dataclass(frozen=True)
class BodySettings(Settings):
    """The network's body, and what it sees.

    Attributes:
      model: A module or a `Model`, or a function that returns one, which may take a key. It maps encoded observations
        to features. The default is a `NatureCNN` for images, and otherwise a 64x64 `MLP`.
      normalize_observations: Standardizes each feature by running statistics, saved with the policy.
      len_history_for_policy: Above 1, the body sees that many of the latest observations, on a new axis 1.
        The default is 1, or a `FrameStackMLP`'s `n_frames`. For a `SerializedPolicy` it is the most steps that it sees.
      init_policy_from_world_model_output_dir: A world model's run, whose torso a new policy's body starts from.
      world_model_towers: Which bodies start from it: 'both', 'policy', 'value', or 'none' for its architecture alone.
      freeze_world_model_towers: Whether those stay as they are.
    """

    model: Any = None
    normalize_observations: Flag = False
    len_history_for_policy: OptionalCount = None
    init_policy_from_world_model_output_dir: checks.OptionalPlace = None
    world_model_towers: Annotated[str, checks.one_of(["both", "policy", "value", "none"])] = "both"
    freeze_world_model_towers: Flag = False


class Outputs(NamedTuple):
    """`parameters` are those of the distribution over actions. `value` is None in a network without one."""

    parameters: Float[Array, "batch parameters"]
    value: Any
    model_state: Tree


class PolicyNetwork(abc.ABC):
    """Pure functions over weights named `torso`, `policy_head` and, where there are such, `value_torso`, `value_head`.

    The model state's `value_scale` turns the network's value into units of the environment's reward.

    Attributes:
      kind: What a checkpoint calls the class.
      heads: The arguments beside the spaces and the body that shape the weights or the outputs.
      split_batch: Spreads a batch of training over the devices. The trainer sets it.
    """

    kind: ClassVar[str]
    default_body: ClassVar[Any] = MLP((64, 64), "tanh", out_activation=True, kernel_init="orthogonal")
    towers: tuple[str, ...] = ("torso",)
    heads: Mapping[str, Any] = {}

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, body: BodySettings) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.distribution = distribution_for(action_space)
        default = NatureCNN() if _is_large_image(observation_space) else self.default_body
        module = default if body.model is None else instantiate("model", body.model)
        if isinstance(module, SerializedPolicy | ScaledMLP):
            module = suited_body(
                module,
                observation_space,
                action_space,
                body.normalize_observations,
                bool(body.init_policy_from_world_model_output_dir),
            )
        self.history: ObservationHistory | StepHistory
        if isinstance(module, SerializedPolicy):
            length = body.len_history_for_policy or _DEFAULT_SERIALIZED_WINDOW
            self.history = StepHistory(observation_space, self.distribution, module, length)
        else:
            length = body.len_history_for_policy or (module.n_frames if isinstance(module, FrameStackMLP) else 1)
            self.history = ObservationHistory(observation_space, length)
        self.settings = dataclasses.replace(body, model=module, len_history_for_policy=length)
        self.split_batch: Callable[[Tree], Tree] = lambda batch: batch
        self._body: Model = as_model(module)

    @abc.abstractmethod
    def _init_heads(self, keys: PRNGKeyArray, width: int) -> dict[str, Tree]:
        """Takes two keys."""

    @abc.abstractmethod
    def _apply_heads(self, weights: Tree, features: Mapping[str, Features]) -> tuple[Array, Array | None]:
        """Returns the parameters and the value."""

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
        return type(self).__module__.startswith(f"{__package__}.")

    def spec(self) -> dict[str, Any]:
        body = spec_of(self.settings.model, jax.eval_shape(self._blank_inputs))
        return {
            "kind": "policy",
            "observation_space": spaces.describe_space(self.observation_space),
            "action_space": spaces.describe_space(self.action_space),
            "network": body if self.is_stock else export_policy(self) | {"subclass": type(self).__name__, "body": body},
            "normalize_observations": self.settings.normalize_observations,
            "len_history_for_policy": self.history.length,
            "heads": {"kind": self.kind, **self.heads},
        }

    def init(self, key: PRNGKeyArray) -> tuple[Tree, Tree]:
        """Returns the weights and the model state."""
        inputs, keys = self._blank_inputs(), jax.random.split(key, 2 + len(self.towers))
        weights: dict[str, Tree] = {}
        state: dict[str, Tree] = {"value_scale": jnp.ones((), jnp.float32)}
        for tower, tower_key in zip(self.towers, keys[2:], strict=True):
            weights[tower], state[tower] = self._body.init(tower_key, inputs)
        width = jax.eval_shape(lambda: self._features("torso", weights, state, inputs, key, False)[0]).shape[1]
        if self.settings.normalize_observations:
            encoded = encode_observations(self.observation_space, blank_observations(self.observation_space, 1))
            state["normalizer"] = jax.tree.map(lambda leaf: Moments.empty(leaf.shape[1:]), encoded)
        return weights | self._init_heads(keys[:2], width), state

    def check_batch_fits(self, name: str, n: int, weights: Tree = ()) -> None:
        """Refuses a setting that sends more windows through the body at once than memory holds.

        With the weights, whose shapes will do, the outputs of the widest layer count too.
        """
        observation = blank_observations(self.observation_space, 1)
        widest = max((leaf.shape[-1] for leaf in jax.tree.leaves(weights) if leaf.ndim > 1), default=0)
        n_bytes = self.history.length * sum(leaf.nbytes for leaf in jax.tree.leaves(observation)) + 4 * widest
        check_fits_in_memory(f"A batch of {name} = {n:,}", n * n_bytes, f"Lower {name}.")

    def prepare(self, state: Tree, windows: Tree) -> Tree:
        """Returns what the body sees of a batch of windows of raw observations."""
        if isinstance(self.history, StepHistory):
            return self.history.as_steps(windows)
        if isinstance(self.settings.model, ScaledMLP):
            return windows

        def prepare_each(observations: Tree) -> Tree:
            inputs = encode_observations(self.observation_space, observations)
            if "normalizer" in state:
                return jax.tree.map(lambda leaf, moments: moments.standardize(leaf), inputs, state["normalizer"])
            return inputs

        return self.history.map_observations(prepare_each, windows)

    def in_windows(self, rollout: Rollout) -> Rollout:
        """Returns the steps of a rollout, with each observation as the window that `apply` takes."""
        return self.history.in_windows(rollout._replace(collected_by=()))._replace(carry=())

    def observe(self, state: Tree, observations: Tree) -> Tree:
        """Returns the model state with a batch of raw observations added to the statistics."""
        if not self.settings.normalize_observations:
            return state
        inputs = encode_observations(self.observation_space, observations)
        return state | {"normalizer": jax.tree.map(lambda x, m: m.including(x), inputs, state["normalizer"])}

    def apply(self, weights: Tree, state: Tree, windows: Tree, key: PRNGKeyArray | None = None) -> Outputs:
        """Runs in training mode (dropout, batch statistics) if given a key. Unused outputs cost nothing."""
        inputs = self.prepare(state, windows if key is None else self.split_batch(windows))
        features, new_state = {}, dict(state)
        for index, tower in enumerate(self.towers):
            tower_key = jax.random.key(0) if key is None else jax.random.fold_in(key, index)
            features[tower], new_state[tower] = self._features(
                tower, weights, state, inputs, tower_key, key is not None
            )
        return Outputs(*self._apply_heads(weights, features), new_state)

    def actor(self) -> Actor:
        if isinstance(self.history, StepHistory) and self.is_stock:  # The cache goes round `apply`.
            return self._actor_with_cache(self.history)

        def act(weights: Tree, state: Tree, carry: Tree, observations: Tree, noise: Array) -> tuple[Action, Tree]:
            windows, carry = self.history.look(carry, observations)
            sample = self.distribution.sample(self.apply(weights, state, windows).parameters, noise)
            if isinstance(self.history, StepHistory):
                carry = carry._replace(last_sample=sample)
            return Action(sample, self.distribution.to_action(sample)), carry

        return Actor(act, self.distribution.draw_noise, self.history.initial_carry)

    def infer(self, weights: Tree, state: Tree, carry: Tree, observations: Tree) -> tuple[dict[str, Array], Tree]:
        """Returns what a user gets from a trained policy, by name, and the carry."""
        windows, new_carry = self.history.look(carry, observations)
        parameters, value, _ = self.apply(weights, state, windows)
        outputs = {"action": self.distribution.greedy_action(parameters), "action_parameters": parameters}
        if not self.is_stock:  # It may have an actor of its own.
            no_noise = jnp.zeros((parameters.shape[0], *self.distribution.noise_shape), jnp.float32)
            (_, outputs["action"]), new_carry = self.actor().act(weights, state, carry, observations, no_noise)
        elif isinstance(self.history, StepHistory):
            sample = self.distribution.greedy_sample(parameters)
            new_carry = self.history.refreshed(_torso_variables(weights, state), new_carry._replace(last_sample=sample))
        return outputs | ({} if value is None else {"value": value * state["value_scale"]}), new_carry

    def _actor_with_cache(self, history: StepHistory) -> Actor:
        def act(weights: Tree, state: Tree, carry: Tree, observations: Tree, noise: Array) -> tuple[Action, Tree]:
            features, carry = history.read(_torso_variables(weights, state), carry, observations)
            sample = self.distribution.sample(
                self._apply_heads(weights, dict.fromkeys(self.towers, features))[0], noise
            )
            return Action(sample, self.distribution.to_action(sample)), carry._replace(last_sample=sample)

        def refresh(weights: Tree, state: Tree, carry: Tree) -> Tree:
            return history.refreshed(_torso_variables(weights, state), carry)

        return Actor(act, self.distribution.draw_noise, history.initial_carry, refresh=refresh)

    def _blank_inputs(self) -> Tree:
        windows, _ = self.history.look(self.history.initial_carry(1), blank_observations(self.observation_space, 1))
        return self.prepare({}, windows)

    def _features(
        self, tower: str, weights: Tree, state: Tree, inputs: Tree, key: PRNGKeyArray, train: bool
    ) -> tuple[Features, Tree]:
        outputs, new_state = self._body.apply(weights[tower], state[tower], inputs, key, train)
        return flatten_features(outputs).astype(jnp.float32), new_state


def _torso_variables(weights: Tree, state: Tree) -> Tree:
    return {"params": weights["torso"], **state["torso"]}


def _is_large_image(space: spaces.Space) -> bool:
    sides = sorted(space.shape or ())
    return len(sides) in (2, 3) and space.dtype == jnp.uint8 and sides[-2] >= _LEAST_IMAGE_SIDE


def init_head(key: PRNGKeyArray, n_inputs: int, n_outputs: int, gain: float) -> dict[str, Array]:
    kernel = jax.random.normal(key, (n_inputs, n_outputs), jnp.float32) * (gain / math.sqrt(n_inputs))
    return {"kernel": kernel, "bias": jnp.zeros(n_outputs, jnp.float32)}


def apply_head(head: Mapping[str, Array], features: Features) -> Array:
    return features @ head["kernel"] + head["bias"][None]
