"""Lets `call_envs` change a compiled environment.

Compiled code holds an attribute as it was when traced. So each number or array that a call has changed becomes an
argument of the program: the first change compiles once more, and later ones compile nothing. The user's own object,
which evaluation may share, is never changed.
"""

import collections
import copy
import io
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import jax
import numpy as np

from traxel.errors import RunError, UsageError, summarize
from traxel.models.model import Tree
from traxel.rl.envs import calls, plain_data
from traxel.rl.envs.jax.adapted import AdaptedEnv, as_made
from traxel.rl.envs.jax.compiled import CompiledEnv, trace_step
from traxel.rl.envs.jax.ports import is_port
from traxel.secrets import redact_text
from traxel.trainer.named_arrays import NamedArrays

Parameters = dict[str, Any]
"""Numbers and arrays by their place among the attributes, such as "wind" or "physics/gravity"."""

_FIXED = ("observation_space", "action_space", "max_episode_steps")
_KEY = "parameters"


def with_parameters(env: CompiledEnv, parameters: Parameters) -> CompiledEnv:
    """Returns a shallow copy that holds them. They may be tracers."""
    if isinstance(env, AdaptedEnv):
        return AdaptedEnv(with_parameters(env.env, parameters), env.reading)
    changed, attributes = copy.copy(env), _attributes(env)
    for name in {place.partition("/")[0] for place in parameters}:
        leaves, structure = _flatten({name: attributes[name]})
        vars(changed).update(structure.unflatten([parameters.get(place, leaf) for place, leaf in leaves.items()]))
    return changed


def call(
    env: CompiledEnv, parameters: Parameters, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Parameters]:
    """Returns the answer and the new parameters. A call that is refused or fails changes nothing."""
    calls.check_name(name)
    traced, env = env, as_made(env)
    if is_port(env):
        raise UsageError(
            f"call_envs cannot reach Gymnasium's {type(env).__name__}, since its JAX port runs in its place. "
            "Set env_backend='gymnasium'."
        )
    trial = _deep_copy(env, parameters)
    member = calls.find([trial], name)
    if not callable(member):
        if args or kwargs:
            raise UsageError(f"{name} is an attribute, and takes no arguments. To set it, call a method of your own.")
        return member, parameters
    leaves, structure = _flatten(vars(trial))
    before = {place: _fingerprint(leaf) for place, leaf in leaves.items()}
    shared = _shared_parts(vars(trial))
    shared_before = _fingerprint(shared)
    try:
        answer = member(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    except Exception:
        raise RunError(f"call_envs({name!r}) failed. It raised:\n{redact_text(traceback.format_exc())}") from None
    leaves, new_structure = _flatten(vars(trial))
    if new_structure != structure:
        place = min(leaves.keys() ^ before.keys(), default="an attribute")
        raise _refusal(env, name, f"adds, removes or rebuilds {place}", "Set each in __init__, and keep its form.")
    changed = {place: leaf for place, leaf in leaves.items() if _fingerprint(leaf) != before[place]}
    if _fingerprint(shared) != shared_before:
        raise _refusal(env, name, "changes an object that lies in two attributes", "Hold it only once.")
    for place, leaf in changed.items():
        if place.partition("/")[0] in _FIXED:
            raise _refusal(env, name, f"changes {place}", "That is fixed. To vary a time limit, return `truncated`.")
        if not _is_numeric(leaf):
            raise _refusal(
                env, name, f"changes {place}", "Change only numbers and arrays, in attributes or in pytrees of them."
            )
    new = parameters | changed
    if _forms(new) != _forms(parameters) and (problem := _tracing_problem(traced, new)):
        raise _refusal(env, name, f"changes {', '.join(changed)}", problem)
    return answer, new


def to_saved(parameters: Parameters) -> NamedArrays:
    """Each keeps its type and its precision, since the next call computes with it."""
    stored = {place: (isinstance(leaf, jax.Array), leaf) for place, leaf in sorted(parameters.items())}
    return {_KEY: plain_data.to_array(stored)} if stored else {}


def from_saved(env: CompiledEnv, saved: NamedArrays) -> Parameters:
    if _KEY not in saved:
        return {}
    stored = plain_data.from_array(saved[_KEY])
    parameters = {place: jax.numpy.asarray(leaf) if is_jax else leaf for place, (is_jax, leaf) in stored.items()}
    if parameters.keys() - _flatten(_attributes(as_made(env)))[0].keys() or _tracing_problem(env, parameters):
        raise UsageError(
            f"call_envs has changed {', '.join(parameters)} in this run, and {type(as_made(env)).__name__} cannot "
            "take the saved values. Give the environment as it was, or start a new run with init_checkpoint."
        )
    return parameters


def are_saved(saved: NamedArrays) -> bool:
    return _KEY in saved


def _attributes(env: CompiledEnv) -> dict[str, Any]:
    """With the data that the class holds, which a method may change in place."""
    own = [kind for kind in reversed(type(env).__mro__) if kind is not object]
    of_class = {
        name: value for kind in own for name, value in vars(kind).items() if not name.startswith(("__", "_abc"))
    }
    data = {name: value for name, value in of_class.items() if not callable(value) and not hasattr(value, "__get__")}
    return data | vars(env)


def _flatten(attributes: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(dict(attributes), is_leaf=lambda node: node is None)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}, structure


def _shared_parts(attributes: Mapping[str, Any]) -> list[Any]:
    """Returns the mutable objects that lie at several places, which parameters would set apart."""
    nodes: list[Any] = []

    def note(node: Any) -> bool:
        nodes.append(node)
        return False

    jax.tree.leaves(attributes, is_leaf=note)
    counts = collections.Counter(map(id, nodes))
    return [node for node in nodes if counts[id(node)] > 1 and isinstance(node, dict | list | np.ndarray)]


def _deep_copy(env: CompiledEnv, parameters: Parameters) -> CompiledEnv:
    trial = with_parameters(env, parameters)
    copies: dict[int, Any] = {}
    for name, value in _attributes(trial).items():
        try:
            _fingerprint(value, forbidden=env)
            vars(trial)[name] = copy.deepcopy(value, copies)
        except Exception as error:
            raise UsageError(
                f"call_envs works on a copy of a compiled environment, and {type(env).__name__}.{name} cannot be "
                f"copied ({summarize(error)}). Keep only data in attributes, and make functions methods."
            ) from error
    return trial


def _fingerprint(value: Any, forbidden: CompiledEnv | None = None) -> bytes:
    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if forbidden is not None and part is forbidden:
                raise ValueError("it refers to the environment itself, and would go on seeing the old values")
            return id(part) if isinstance(part, type) else None

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return isinstance(leaf.dtype, np.dtype) and leaf.dtype.kind in "biuf"
    return type(leaf) in (bool, int, float)


def _forms(parameters: Parameters) -> dict[str, Any]:
    return {place: jax.typeof(leaf) for place, leaf in parameters.items()}


def _tracing_problem(env: CompiledEnv, parameters: Parameters) -> str | None:
    def states(parameters: Parameters) -> Tree:
        shapes = jax.eval_shape(lambda given: trace_step(with_parameters(env, given))[0], parameters)
        return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), shapes)

    try:
        is_same = states(parameters) == states({})
    except Exception as error:
        return (
            f"`reset` and `step` must then take it as a traced array ({summarize(error)}). "
            "Use jnp.where in place of `if`, and let no shape depend on it."
        )
    return None if is_same else "That changes the shapes or types of the state. Keep them."


def _refusal(env: CompiledEnv, name: str, deed: str, fix: str) -> UsageError:
    return UsageError(f"call_envs({name!r}) is refused: it {deed} of the compiled {type(env).__name__}. {fix}")
