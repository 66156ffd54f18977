"""Calls of an environment's own methods, and the log from which a new environment is told the same."""

import contextlib
import copy
import dataclasses
import inspect
import pickle
import traceback
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle

from traxel.errors import RunError, TraxelError, UsageError, suggest, summarize
from traxel.rl.envs import plain_data
from traxel.secrets import redact, redact_text

_TRAINERS_OWN = ("reset", "step", "close", "seed")
_READ_ONLY = ("render", "get_wrapper_attr", "has_wrapper_attr", "get_resume_state")
_CALLS_PER_BLOCK = 512
_MISSING = object()


class Call(NamedTuple):
    """A method's name and arguments, and how the call first went.

    Attributes:
      has_failed: It raised in some environment, perhaps after changing that or another.
      has_answered: It gave something other than None. What it read may be missing when it is repeated.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_failed: bool = False
    has_answered: bool = False


class Outcome(NamedTuple):
    """What came of a call in one environment."""

    answer: Any = None
    may_have_changed: bool = False
    error: TraxelError | None = None


def check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise UsageError(f"call_envs takes the name of a method or attribute, but got a {type(name).__name__}.")
    if name in _TRAINERS_OWN:
        raise UsageError(f"call_envs cannot call {name!r}, which the trainer alone may. Call a method of your own.")


def new_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Holds the arguments as a checkpoint would give them back, so that a repeat is the very same call."""
    check_name(name)
    data = plain_data.encode((tuple(args), dict(kwargs)), f"The arguments of call_envs({name!r})")
    return Call(name, *plain_data.decode(data))


def to_log(call: Call, outcomes: Sequence[Outcome]) -> Call | None:
    """Returns None for a call that has changed nothing for sure."""
    if call.name in _READ_ONLY or not any(outcome.may_have_changed for outcome in outcomes):
        return None
    return call._replace(
        has_failed=any(outcome.error for outcome in outcomes),
        has_answered=any(outcome.answer is not None for outcome in outcomes),
    )


def answers_of(call: Call, outcomes: Sequence[Outcome]) -> list[Any]:
    for index, outcome in enumerate(outcomes):
        if outcome.error:
            raise type(outcome.error)(f"call_envs({call.name!r}) failed in environment {index}. {outcome.error}")
    return [_detached(outcome.answer) for outcome in outcomes]


def make_call(layers: Sequence[Any], call: Call) -> Outcome:
    """Never raises. `layers` are one environment's wrappers and itself, outermost first."""
    try:
        member = find(layers, call.name)
        check_arguments(member, call)
        check_assignment(call, lambda name: find(layers, name))
    except UsageError as error:
        return Outcome(error=error)
    except Exception:
        return Outcome(error=_current_failure())
    if not callable(member):
        return Outcome(member)
    args, kwargs = _copy((call.args, call.kwargs))
    try:
        return Outcome(member(*args, **kwargs), may_have_changed=True)
    except Exception:
        return Outcome(may_have_changed=True, error=_current_failure())


def repeat_calls(layers: Sequence[Any], calls: list[Call]) -> None:
    methods: dict[str, Any] = {}
    # Plain tuples copy several times as fast.
    for name, args, kwargs, has_failed, has_answered in _copy(list(map(tuple, calls))):
        method = methods.get(name)
        try:
            if not inspect.ismethod(method):
                method = methods[name] = find(layers, name)
            method(*args, **kwargs)
        except Exception as error:
            if not (has_failed or (has_answered and method is not None)):
                raise cannot_repeat(name, error) from error


def cannot_repeat(name: str, error: Exception) -> UsageError:
    return UsageError(
        f"A new environment must be told all that call_envs told earlier ones, and {name!r} fails there "
        f"({redact_text(summarize(error))}). Make it work on an environment that has just been reset, or start a "
        "new run with init_checkpoint."
    )


def find(layers: Sequence[Any], name: str) -> Any:
    """As Gymnasium's `get_wrapper_attr`, for the old API too."""
    for layer in layers:
        if (member := getattr(layer, name, _MISSING)) is not _MISSING:
            return member
    hint = suggest(name, {known for layer in layers for known in dir(layer)})
    raise UsageError(f"{type(layers[-1]).__name__} has no method or attribute {name!r}.{hint}")


def check_arguments(member: Any, call: Call) -> None:
    """Refuses arguments that would be ignored, and secrets."""
    if not callable(member) and (call.args or call.kwargs):
        raise UsageError(
            f"{call.name} is an attribute, and takes no arguments. To set it, call a method of your own, "
            f"or call_envs('set_wrapper_attr', {call.name!r}, value)."
        )
    named = dict(call.kwargs)
    with contextlib.suppress(TypeError, ValueError):
        named |= inspect.signature(member).bind_partial(*call.args).arguments
    for name, value in [*named.items(), (call.name, (*call.args, *call.kwargs.values()))]:
        text = _as_text(value)
        # A bare `key` that is one word names an entry, as in `set_option(key, value)`.
        is_entry = name == "key" and isinstance(text, str) and text.replace("_", "").isalpha()
        if not is_entry and redact(text, name) != text:
            raise UsageError(
                f"Its arguments look like a secret, under {name!r}, and every checkpoint would hold them. Give the "
                "secret in env_kwargs or an environment variable; if it is none, use another name."
            )


def check_assignment(call: Call, look_up: Callable[[str], object]) -> None:
    """Gymnasium's `set_wrapper_attr` would make a misspelt attribute, which nothing reads."""
    name = call.args[0] if call.args else call.kwargs.get("name")
    if call.name == "set_wrapper_attr" and isinstance(name, str) and "force" not in call.kwargs:
        try:
            look_up(name)
        except UsageError as error:
            raise UsageError(f"{error} To make a new one, add force=True.") from None


def pack(outcome: Outcome) -> bytes:
    """Makes an outcome fit to cross to another process."""
    try:
        return bytes(cloudpickle.dumps(outcome))
    except Exception as error:
        problem = UsageError(f"Its answer cannot leave its process ({summarize(error)}). Return plain data.")
        return pickle.dumps(Outcome(None, outcome.may_have_changed, problem))


def unpack(data: bytes) -> Outcome:
    try:
        outcome: Outcome = pickle.loads(data)
    except Exception as error:
        problem = UsageError(f"Its answer cannot be read in this process ({summarize(error)}). Return plain data.")
        return Outcome(None, True, problem)
    return outcome


class CallLog:
    """Calls in order, in compressed blocks.

    Nothing tells a getter from a setter, or a setter from `harder()`, so every call is kept. The exception is
    `set_wrapper_attr`, whose meaning is known: a value that is replaced before any method could read it is dropped.
    """

    def __init__(self, blocks: Sequence[bytes] = ()) -> None:
        self._full = list(blocks[:-1])
        self._latest = _read_block(blocks[-1]) if blocks else []

    def __bool__(self) -> bool:
        return bool(self._latest)

    def append(self, call: Call) -> None:
        if attribute := _assigned_attribute(call):
            for index in reversed(range(len(self._latest))):
                earlier = _assigned_attribute(self._latest[index])
                if earlier == attribute:
                    del self._latest[index]
                if earlier in (attribute, None):
                    break
        if len(self._latest) == _CALLS_PER_BLOCK:
            self._full, self._latest = self.blocks(), []
        self._latest.append(call)

    def blocks(self) -> list[bytes]:
        return [*self._full, zlib.compress(plain_data.encode(list(map(tuple, self._latest))))] if self else []

    def batches(self) -> Iterator[list[Call]]:
        yield from map(_read_block, self._full)
        if self._latest:
            yield self._latest


def _read_block(block: bytes) -> list[Call]:
    return list(map(Call._make, plain_data.decode(zlib.decompress(block))))


def _assigned_attribute(call: Call) -> str | None:
    is_assignment = call.name == "set_wrapper_attr" and len(call.args) == 2 and not (call.kwargs or call.has_failed)
    return call.args[0] if is_assignment else None


def _copy(value: Any) -> Any:
    """Each environment gets arguments of its own, since it may keep and change them."""
    return pickle.loads(pickle.dumps(value))


def _detached(answer: Any) -> Any:
    """Data from a worker is a copy. From this process, it must not go on changing with the environment either."""
    if isinstance(answer, Collection) or dataclasses.is_dataclass(answer):
        with contextlib.suppress(Exception):
            return copy.deepcopy(answer)
    return answer


def _current_failure() -> RunError:
    return RunError(f"It raised:\n{redact_text(traceback.format_exc())}")


def _as_text(value: Any) -> Any:
    """Returns the data in the types that `redact` reads, without its arrays."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if isinstance(value, str | int):
        return value
    return [_as_text(item) for item in value] if hasattr(value, "__iter__") and not hasattr(value, "dtype") else None
