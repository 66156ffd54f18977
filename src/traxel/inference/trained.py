"""What a loaded policy and a loaded model have in common."""

import abc
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from traxel.errors import UsageError, suggest
from traxel.export import formats
from traxel.export.exportable import Exportable, NamedWeights, named_leaves
from traxel.inference.network_specs import is_stock, needs_model
from traxel.models.model import Tree
from traxel.settings.checks import PathLike
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.named_arrays import NamedArrays, from_named, list_some, mismatches
from traxel.trainer.starting.restoring import upgraded

_ENV_SETTINGS = ("env_name", "eval_env")


class Loaded(NamedTuple):
    """One step of a run.

    Attributes:
      state: The model state as a pytree, on the host.
      network: The weights and the model state as pytrees, on the device.
    """

    checkpoint: Checkpoint
    state: Tree
    network: tuple[Tree, Tree]


class Trained(abc.ABC):
    """A network with the weights of one step of a run."""

    def __init__(self, checkpoint: Checkpoint, model: Any, init: Callable[[PRNGKeyArray], tuple[Tree, Tree]]) -> None:
        self._has_source = model is not None or is_stock(checkpoint.network_spec["network"])
        self._template, self._state_template = jax.eval_shape(lambda: init(jax.random.key(0)))
        state = upgraded(self._state_template, checkpoint.model_state)
        if problems := mismatches(self._template, checkpoint.weights) + mismatches(self._state_template, state):
            raise UsageError(f"The model does not fit the run:{list_some(problems)}\nPass the one that was trained.")
        self._load(checkpoint.as_snapshot().replace(model_state=state).with_reading(path=checkpoint.reading.path))

    @property
    def training_step(self) -> int:
        """The step that the weights are from."""
        return self._checkpoint.step

    @property
    def settings(self) -> dict[str, Any]:
        """The run's settings, as plain data."""
        return self._checkpoint.settings

    @property
    def weights(self) -> NamedArrays:
        """A new dict of read-only arrays, by names such as "torso/dense_0/kernel". See `with_weights`."""
        return _read_only(self._checkpoint.weights)

    @property
    def model_state(self) -> NamedArrays:
        """The arrays that gradients do not train, such as observation statistics, by name."""
        return _read_only(self._checkpoint.model_state)

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """Returns a copy with some or all weights replaced.

        Args:
          weights: The new arrays by name. An empty dict gives a plain copy.
        """
        arrays = {name: np.array(array) for name, array in self._completed(weights).items()}
        changed: Self = copy.copy(self)
        changed._start_from(self._checkpoint.replace(weights=arrays))
        return changed

    def export(self, to: PathLike, format: str | None = None, *, overwrite: bool = False) -> None:
        """Exports the network as a function that runs without Traxel, or for safetensors the weights alone.

        Args:
          to: The file to write; for a SavedModel, the folder.
          format: 'savedmodel', 'onnx', 'stablehlo' or 'safetensors'. None goes by the suffix of `to`.
          overwrite: Whether to replace an earlier export of that name, once the new one is whole.
        """
        format = formats.choose_format(to, format)
        if format == "onnx" and not self._has_source:
            raise needs_model("ONNX is made from its source")
        formats.write(self._exportable(), to, format, overwrite)

    @abc.abstractmethod
    def _example_inputs(self) -> dict[str, Tree]:
        """Returns a valid batch of one for each argument of `_outputs`."""

    @abc.abstractmethod
    def _outputs(self, weights: Tree, **inputs: Tree) -> dict[str, Tree]:
        """The pure function to export."""

    def _current(self) -> Loaded:
        """Every use of the weights goes through here, so that a subclass can keep them up to date."""
        return self._loaded

    @property
    def _checkpoint(self) -> Checkpoint:
        return self._current().checkpoint

    @property
    def _state(self) -> Tree:
        return self._current().state

    @property
    def _network(self) -> tuple[Tree, Tree]:
        return self._current().network

    def _load(self, snapshot: Checkpoint) -> None:
        weights = from_named(self._template, snapshot.weights)
        state = from_named(self._state_template, snapshot.model_state)
        self._loaded = Loaded(snapshot, state, jax.device_put((weights, state)))

    def _start_from(self, snapshot: Checkpoint) -> None:
        """Makes a copy its own, with these weights."""
        self._load(snapshot)

    def _as_tree(self, weights: Mapping[str, Any]) -> Tree:
        return from_named(self._template, self._completed(weights))

    def _completed(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        own = self._checkpoint.weights
        if not isinstance(weights, Mapping):
            raise UsageError(f"The weights must be a dict from names to arrays, but are a {type(weights).__name__}.")
        for name, array in weights.items():
            if name not in own:
                raise UsageError(f"The network has no weight {name!r}.{suggest(str(name), own)}")
            if np.shape(array) != own[name].shape:
                raise UsageError(f"The weight {name} must have shape {own[name].shape}, but has {np.shape(array)}.")
        return own | {name: as_array(array).astype(own[name].dtype) for name, array in weights.items()}

    def _flat(self, trees: Mapping[str, Tree]) -> dict[str, Any]:
        """Names the arrays of an export's inputs or outputs."""
        return {name: leaf for prefix, tree in trees.items() for name, leaf in named_leaves(prefix, tree).items()}

    def _exportable(self) -> Exportable:
        arguments = self._example_inputs()
        examples = self._flat(arguments)
        order: list[str] = []

        def function(weights: NamedArrays, inputs: Mapping[str, Any]) -> dict[str, Any]:
            nested = {
                prefix: jax.tree.unflatten(jax.tree.structure(tree), map(inputs.get, self._flat({prefix: tree})))
                for prefix, tree in arguments.items()
            }
            outputs = self._flat(self._outputs(from_named(self._template, weights), **nested))
            order[:] = outputs  # JAX sorts the dicts that it returns.
            return outputs

        jax.eval_shape(function, self.weights, examples)
        spec = self._checkpoint.network_spec
        network = spec["network"] if is_stock(spec["network"]) else None
        shapes = {name: f"{array.dtype}{list(array.shape[1:])}" for name, array in examples.items()}
        metadata = _run_metadata(self._checkpoint) | {"network": network, "inputs": shapes}
        metadata |= {name: entry for name, entry in spec.items() if name.endswith("_space")}
        return Exportable(self.weights, self.model_state, metadata, function, examples, list(order))


def export_weights(checkpoint: Checkpoint, to: PathLike, overwrite: bool) -> None:
    """Writes safetensors, which takes no network."""
    weights = NamedWeights(checkpoint.weights, checkpoint.model_state, _run_metadata(checkpoint))
    formats.write(weights, to, "safetensors", overwrite)


def as_array(value: Any) -> Any:
    """Leaves a traced array alone, so that pure functions work under `jit` and `grad`."""
    return value if isinstance(value, jax.core.Tracer) else np.asarray(value)


def _run_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"step": checkpoint.step, "settings": _without_env_arguments(checkpoint.settings)}


def _without_env_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An export is made to be handed on, and any argument of an environment may be private, whatever its name."""
    names = {name: text.partition("(")[0] for name in _ENV_SETTINGS if isinstance(text := settings.get(name), str)}
    return {name: value for name, value in settings.items() if not name.endswith("env_kwargs")} | names


def _read_only(arrays: NamedArrays) -> NamedArrays:
    views = {name: array.view() for name, array in arrays.items()}
    for view in views.values():
        view.flags.writeable = False
    return views
