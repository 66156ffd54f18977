"""Decides when a summary is stored: at once, by a thread when its arrays are ready, or by a compiled program."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from traxel.errors import UsageError
from traxel.jaxboard import backlog, media
from traxel.jaxboard.trees import is_device_array, is_traced
from traxel.settings import checks

STEP_LIMIT = 2**63 - 1
_MOST_BYTES_AT_ONCE = 1 << 16  # Of arrays that are ready. More would take the caller milliseconds to encode.

_logger = logging.getLogger("traxel")


class Call(NamedTuple):
    """What one call of the writer asks for.

    Attributes:
      arguments: The arrays of each tag.
      encode: Makes a summary of one tag's arrays.
      check: Raises what `encode` would for their shapes and types, and reads no value.
      store: Takes summaries by tag, and their step.
    """

    arguments: Mapping[str, Sequence[Any]]
    encode: Callable[..., Any]
    check: Callable[..., object]
    store: Callable[[Mapping[str, Any], int], None]


class LaterStep:
    """A step that is still on its device. Until the backlog has read it, `value` is the one before."""

    def __init__(self, before: "int | LaterStep") -> None:
        self.value: int = before if isinstance(before, int) else before.value
        self.is_known = False

    def __str__(self) -> str:
        return str(self.value) if self.is_known else "given last"


class Dispatcher:
    """Keeps each tag's points in the order of the calls. A tag never waits for another.

    Attributes:
      step: The last one given.
      hand_on: If set, it takes what a compiled function logs once this is closed.
    """

    def __init__(self, is_enabled: bool) -> None:
        self.step: int | LaterStep = 0
        self.backlog = backlog.Backlog()
        self.is_closed = False
        self.hand_on: Callable[[Mapping[str, Any], int], None] | None = None
        self._is_enabled = is_enabled
        self._has_staged = False

    def skips(self, step: Any, every: int) -> bool:
        """Spares the walk over a pytree at a step that `write` would skip. Other steps are left to `write`."""
        if type(step) is int and type(every) is int and every > 1 and step % every and abs(step) < STEP_LIMIT:
            self.step = step
            return True
        return False

    def write(self, call: Call, step: Any, every: int) -> None:
        every = every if type(every) is int and every > 0 else checks.check_count("every", every)
        self.backlog.raise_error()
        arrays = [each for arguments in call.arguments.values() for each in arguments if _can_wait(each)]
        is_tracing = any(map(is_traced, [step, *arrays]))
        # A copy of a large model might not fit on its device, so the caller waits for that.
        may_defer = (n_bytes := _n_bytes(arrays)) <= backlog.MOST_BYTES_WAITING
        try:
            step = _check_traced_step(step) if is_tracing else self._read_step(step, may_defer)
        except UsageError as error:
            raise about(next(iter(call.arguments), "{}"), error) from error
        if isinstance(step, int) and step % every:
            self.step = step
        elif is_tracing:
            self._stage(call, step, every)
        elif not isinstance(step, int) or (may_defer and not _is_quick(arrays, n_bytes)):
            self._defer(call, step, every, n_bytes)
        else:
            self._store(call, {tag: _encode(call, tag, each) for tag, each in call.arguments.items()}, step)
            self.step = step

    def wait(self) -> None:
        """Returns once all is stored, or has failed."""
        try:
            if self._has_staged:
                from traxel.jaxboard import devices

                devices.wait_for_callbacks()
        finally:
            self.backlog.wait()

    def _read_step(self, step: Any, may_defer: bool) -> Any:
        """Returns an int, or else what the backlog will read one from."""
        if step is None:
            if isinstance(last := self.step, int):
                return last
            if not may_defer:
                self.backlog.wait()
            return last.value if last.is_known or not self.backlog.tags else last
        if may_defer and _can_wait(step) and step.size == 1 and step.dtype.kind in "iu" and not step.is_ready():
            return step
        return check_step("The step", step)

    def _store(self, call: Call, summaries: Mapping[str, Any], step: int, may_wait: bool = True) -> None:
        if behind := {tag: summary for tag, summary in summaries.items() if tag in self.backlog.tags}:
            summaries = {tag: summary for tag, summary in summaries.items() if tag not in behind}
            if may_wait:
                self.backlog.make_room(0)
            self.backlog.put(behind.keys(), 0, lambda: call.store(behind, step))
        call.store(summaries, step)

    def _defer(self, call: Call, step: Any, every: int, n_bytes: int) -> None:
        from traxel.jaxboard import devices

        pending, call = _Pending(call), call._replace(arguments={})
        if not self._is_enabled:
            return
        is_on_device = is_device_array(step)
        self.backlog.make_room(n_bytes)
        fetch = devices.copy([*pending.take_arrays(), *([step] if is_on_device else [])])
        when = LaterStep(self.step) if is_on_device else step
        if isinstance(when, int):
            self._store(call, pending.take_summaries(), when)

        def finish() -> None:
            arrays = fetch()
            if is_on_device:
                when.value, when.is_known = check_step("The step", arrays.pop()), True
            number = when if isinstance(when, int) else when.value
            if number % every == 0:
                call.store(pending.encode(arrays), number)

        self.step = when
        self.backlog.put(pending.tags(), n_bytes, finish)

    def _stage(self, call: Call, step: Any, every: int) -> None:
        """A disabled writer stages it too, since all processes must compile the same program."""
        from traxel.jaxboard import devices

        pending, call = _Pending(call), call._replace(arguments={})
        constant = step if isinstance(step, int) else None  # It may not fit JAX's 32 bits.

        def receive(index: tuple[int, ...], step: Any, arrays: list[Any]) -> None:
            # An error that was raised here would break the program, and every later one with an ordered callback.
            with self.backlog.keeping_errors(pending.tags()):
                with naming(pending.tags()[0]):
                    number = check_step("The step", step) if constant is None else constant
                hand_on = self.hand_on if self.is_closed else None
                if number % every or not (self._is_enabled or hand_on):
                    return
                if self.is_closed and not hand_on:
                    _warn_of_closed_writer(pending.tags()[0])
                    return
                suffix = "".join(f"/{each}" for each in index)
                summaries = {tag + suffix: summary for tag, summary in pending.encode(arrays).items()}
                if hand_on:
                    hand_on(summaries, number)
                else:  # The backlog may be waiting for this very program.
                    self._store(call, summaries, number, may_wait=False)

        self._has_staged = True
        if pending.tags():
            devices.call_back(receive, pending.take_arrays(), *((step, every) if constant is None else (0, 1)))


class _Pending:
    """A call of which some arrays have no value yet. It keeps nothing that the caller could change or donate."""

    def __init__(self, call: Call) -> None:
        self._call = call._replace(arguments={})
        self._summaries: dict[str, Any] = {}
        self._arguments: dict[str, list[Any]] = {}  # With None for each of `_arrays`.
        self._arrays: list[Any] = []
        for tag, arguments in call.arguments.items():
            if not (arrays := [each for each in arguments if _can_wait(each)]):
                self._summaries[tag] = _encode(call, tag, arguments)
                continue
            try:
                kept = [None if _can_wait(each) else media.as_array(each).copy() for each in arguments]
                call.check(*_filled(kept, (_zeros(each.shape, each.dtype) for each in arrays)))
            except UsageError as error:
                raise about(tag, error) from error
            self._arguments[tag] = kept
            self._arrays += arrays

    def tags(self) -> list[str]:
        return [*self._summaries, *self._arguments]

    def take_arrays(self) -> list[Any]:
        arrays, self._arrays = self._arrays, []
        return arrays

    def take_summaries(self) -> dict[str, Any]:
        """Returns those of the tags that have no device array."""
        summaries, self._summaries = self._summaries, {}
        return summaries

    def encode(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Takes the values of `take_arrays`."""
        rest = iter(arrays)
        filled = {tag: _filled(kept, rest) for tag, kept in self._arguments.items()}
        return self._summaries | {tag: _encode(self._call, tag, arguments) for tag, arguments in filled.items()}


@contextlib.contextmanager
def naming(tag: str) -> Iterator[None]:
    """Adds the tag to an error about its value."""
    try:
        yield
    except UsageError as error:
        raise about(tag, error) from error


def about(tag: str, error: UsageError) -> UsageError:
    return UsageError(f"Cannot write {tag!r}. {error}")


def check_step(name: str, step: Any) -> int:
    try:
        number = step if type(step) is int else media.as_numbers(step).item()
    except ValueError as error:
        raise UsageError(f"{name} must be a whole number, but is {step!r}.") from error
    if not abs(number) < STEP_LIMIT or number != int(number):
        raise UsageError(f"{name} must be a whole number that fits 64 bits, but is {step!r}. Count in a finer unit.")
    return int(number)


def _check_traced_step(step: Any) -> Any:
    if step is None:
        raise UsageError("It is traced, so the last step is not known. Give `step=`, which may be traced too.")
    if _can_wait(step) and step.size == 1 and step.dtype.kind in "iuf":
        return step
    return check_step("The step", step)


def _encode(call: Call, tag: str, arguments: Sequence[Any]) -> Any:
    try:
        return call.encode(*arguments)
    except UsageError as error:
        raise about(tag, error) from error


def _can_wait(value: Any) -> bool:
    """Any other device array fails at once, as it is read."""
    if not is_device_array(value) or not isinstance(value.dtype, np.dtype):
        return False
    return is_traced(value) or (not value.is_deleted() and (value.is_fully_addressable or value.is_fully_replicated))


def _is_quick(arrays: Sequence[Any], n_bytes: int) -> bool:
    return n_bytes <= _MOST_BYTES_AT_ONCE and all(array.is_ready() for array in arrays)


def _n_bytes(arrays: Sequence[Any]) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)


def _filled(kept: Sequence[Any], arrays: Iterator[Any]) -> list[Any]:
    return [next(arrays) if each is None else each for each in kept]


@functools.lru_cache(maxsize=256)
def _zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    """They take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


@functools.lru_cache(maxsize=256)
def _warn_of_closed_writer(tag: str) -> None:
    _logger.warning(
        f"{tag!r} is not written: a compiled function holds a SummaryWriter that is closed. "
        "For another writer, define the function anew."
    )
