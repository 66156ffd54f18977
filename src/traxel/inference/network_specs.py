"""What a checkpoint holds to rebuild its network: a stock one's arguments, a JAX export, or for a world model both."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from traxel import models
from traxel.errors import UsageError, summarize
from traxel.export.tracing import any_batch, export_for_every_platform, with_symbolic_batch
from traxel.inference.batching import with_vmap_rule
from traxel.inference.lengths import Lengths, fits, shapes_as_text
from traxel.models.adapters import as_model, instantiate
from traxel.models.model import Model, Tree
from traxel.models.world.own.model import OwnTorso, OwnWorldModel, features_alone
from traxel.models.world.own.network import OwnNetwork
from traxel.models.world.ranges import ValueRange
from traxel.models.world.world_model import WorldModel
from traxel.secrets import redact_text
from traxel.settings.describe import arguments_of
from traxel.trainer.named_arrays import from_named, leaves_by_name, without_keys

logger = logging.getLogger(__name__)

NetworkSpec = dict[str, Any]

STOCK_NETWORKS = {name: getattr(models, name) for name in models.__all__ if name != "Model"}
KNOWN_NETWORKS = STOCK_NETWORKS | {kind.__name__: kind for kind in (OwnTorso, OwnWorldModel)}
"""With those that Traxel itself puts round a user's network."""


class NeedsModelError(UsageError):
    """The run's network is the user's own, and only its source will do."""


def spec_of(module: Any, inputs: Tree, lengths: Lengths | None = None) -> NetworkSpec:
    """Takes what `instantiate` returns, a batch of one input or its shapes, and the lengths that it trains on."""
    if stock := _stock_spec(module):
        return stock
    if type(module) in KNOWN_NETWORKS.values():
        for name, value in arguments_of(module).items():
            if isinstance(value, OwnNetwork):
                return _spec_around(module, name, value.stored or _own_spec(module, value, inputs))
    try:
        export, *others = _exports(as_model(module), inputs, lengths)
        return {"export": export, "jax_version": jax.__version__} | ({"other_exports": others} if others else {})
    except Exception as error:  # Whatever the reason, it is none to stop training.
        return without_export(redact_text(summarize(error)))


def without_export(problem: str) -> NetworkSpec:
    """Nothing is lost: `rebuild_module` asks for the source."""
    logger.info("JAX cannot export the network (%s), so loading it will need `model=`.", problem)
    return {"export": None, "problem": problem}


def is_stock(spec: NetworkSpec) -> bool:
    return "export" not in spec


def rebuild_module(spec: NetworkSpec, model: Any = None) -> Any:
    """Returns the caller's `model` if there is one, or else the spec's network, which may not train."""
    if "own_argument" in spec:
        return _rebuild_around(spec, model)
    if model is not None:
        return instantiate("model", model)
    if is_stock(spec):
        return _stock_network(spec)
    if spec["export"] is None:
        raise needs_model(f"JAX could not export it ({spec['problem']})")
    try:
        return _from_exports([spec["export"], *spec.get("other_exports", ())])
    except Exception as error:
        versions = f"JAX {jax.__version__} cannot run its export from JAX {spec['jax_version']}"
        raise needs_model(f"{versions} ({summarize(error)})") from error


def needs_model(reason: str) -> NeedsModelError:
    return NeedsModelError(
        f"This run trained a network of your own, and {reason}. The weights are whole: pass the same network "
        "as `model=`, or on the command line as --model=my_module:MyNetwork."
    )


def _stock_spec(module: Any) -> NetworkSpec | None:
    if isinstance(module, OwnNetwork):
        return _stock_spec(module.module)
    if type(module) not in STOCK_NETWORKS.values():
        return None
    arguments = {name: _stock_spec(value) or _as_plain_tuples(value) for name, value in arguments_of(module).items()}
    is_plain = not any(callable(value) or isinstance(value, OwnNetwork) for value in arguments.values())
    return {"name": type(module).__name__, "arguments": arguments} if is_plain else None


def _own_spec(owner: Any, network: OwnNetwork, inputs: Tree) -> NetworkSpec:
    own_inputs = owner.network_inputs(inputs)
    spec = spec_of(network.module, own_inputs)
    if spec["export"] and isinstance(owner, OwnWorldModel) and "features" in owner.outputs:
        spec["encoder"] = spec_of(features_alone(network.module), own_inputs)
    return spec


def _from_own_spec(spec: NetworkSpec) -> OwnNetwork:
    encoder = _from_own_spec(spec["encoder"]) if "encoder" in spec else None
    return OwnNetwork(with_vmap_rule(rebuild_module(spec)), spec, encoder)


def _spec_around(module: Any, own_argument: str, own_spec: NetworkSpec) -> NetworkSpec:
    """A world model is called in several ways, so only the user's network inside it is exported."""
    arguments = {name: _as_plain_tuples(x) for name, x in arguments_of(module).items() if name != own_argument}
    return own_spec | {"name": type(module).__name__, "arguments": arguments, "own_argument": own_argument}


def _rebuild_around(spec: NetworkSpec, model: Any) -> Any:
    """`model` is the user's network, or the stock world model that they had put round it."""
    own_spec = {key: entry for key, entry in spec.items() if key not in ("name", "arguments", "own_argument")}
    module = None if model is None else instantiate("model", model)
    if isinstance(module, WorldModel):
        return module.clone(
            **{name: spec["arguments"][name] for name in ("spaces", "window", "has_terminal_observations")}
        )
    network = _from_own_spec(own_spec) if module is None else OwnNetwork(module)
    return _stock_network(spec | {"arguments": spec["arguments"] | {spec["own_argument"]: network}})


def _as_plain_tuples(value: Any) -> Any:
    if isinstance(value, ValueRange) and value.kind is None:
        return value[:-1]
    return tuple(map(_as_plain_tuples, value)) if isinstance(value, tuple) else value


def _stock_network(spec: NetworkSpec) -> Any:
    if spec["name"] not in KNOWN_NETWORKS:
        raise UsageError(f"This Traxel has no network {spec['name']!r}. Upgrade it.")
    arguments = {name: _stock_network(x) if isinstance(x, dict) else x for name, x in spec["arguments"].items()}
    return KNOWN_NETWORKS[spec["name"]](**arguments)


def _exports(model: Model, inputs: Tree, lengths: Lengths | None) -> list[bytes]:
    """Returns one for every length if the network can be traced without knowing it, or else one for each bucket.

    The weights are arguments by name, so an export is small and serves every step of the run.
    """
    templates = jax.eval_shape(lambda inputs: model.init(jax.random.key(0), inputs), inputs)
    named = jax.eval_shape(lambda trees: tuple(map(without_keys, trees)), templates)
    examples, structure = jax.tree.flatten(inputs)

    def apply(named: tuple[Tree, Tree], leaves: list[Any]) -> Tree:
        weights, state = map(from_named, templates, named)
        return _plain(model.apply(weights, state, jax.tree.unflatten(structure, leaves), jax.random.key(0), False)[0])

    def export_at(leaves: list[Any]) -> bytes:
        return _serialized(
            export_for_every_platform(any_batch(apply, named, leaves), named, with_symbolic_batch(leaves))
        )

    if lengths is None:
        return [export_at(examples)]
    with contextlib.suppress(Exception):
        return [_serialized(export_for_every_platform(apply, named, lengths.symbolic(examples)))]
    return list(map(export_at, [examples, *lengths.other_buckets(examples)]))


def _serialized(exported: jax.export.Exported) -> bytes:
    try:
        return bytes(exported.serialize(vjp_order=1))
    except Exception:
        return bytes(exported.serialize())  # It can still act, but not be fine-tuned.


def _from_exports(serialized: Sequence[bytes]) -> Model:
    exports = [jax.export.deserialize(bytearray(each)) for each in serialized]
    arguments = [jax.tree.unflatten(exported.in_tree, exported.in_avals)[0] for exported in exports]

    def init(key: Any, inputs: Tree) -> tuple[Tree, Tree]:
        weights, state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), arguments[0][0])
        return weights.get("", weights), state.get("", state)  # A lone array has no name.

    def apply(weights: Tree, state: Tree, inputs: Tree, key: Any, train: bool) -> tuple[Tree, Tree]:
        leaves = jax.tree.leaves(inputs)
        for exported, (_, taken) in zip(exports, arguments, strict=True):
            if fits(leaves, taken):
                return exported.call((leaves_by_name(weights), leaves_by_name(state)), leaves), state
        raise needs_model(f"its export takes only shape {' or '.join(shapes_as_text(x) for _, x in arguments)}")

    for exported in exports:
        _check_runs_safely(exported)
        if exported.has_vjp():
            _check_runs_safely(exported.vjp())
    return Model(init, apply)


def _check_runs_safely(exported: jax.export.Exported) -> None:
    """Exports it again, which fails if this JAX cannot read it, or if it calls anything but JAX's own kernels."""
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in exported.in_avals]
    arguments, _ = jax.tree.unflatten(exported.in_tree, shapes)
    jax.export.export(jax.jit(exported.call))(*arguments)


def _plain(outputs: Tree) -> Tree:
    """An export cannot hold the user's own classes, so each becomes a dict of its arrays."""
    if type(outputs) is dict:
        return {str(name): _plain(part) for name, part in outputs.items()}
    if type(outputs) in (tuple, list):
        return type(outputs)(map(_plain, outputs))
    return outputs if jax.tree_util.all_leaves([outputs]) else leaves_by_name(outputs)
