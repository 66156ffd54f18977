"""Trains several runs side by side, in one vmapped program. It uses the trainers' private members."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from traxel._xla.options import small_network_options
from traxel._xla.vmapping import Trace, side_by_side
from traxel.errors import RunError
from traxel.rl.experience.experience import FusedCall
from traxel.rl.trainer import PolicyBasedTrainer
from traxel.trainer.running.together import drive
from traxel.trainer.running.train_loop import Stretch
from traxel.trainer.settings import Budget
from traxel.trainer.trainer import Trainer


class Lane(NamedTuple):
    """`on_turn` is called before the trainer does anything, such as tracing its evaluation."""

    trainer: Any
    budget: Budget
    trace: Trace
    on_turn: Callable[[], None]


def trace_epoch(trainer: Trainer) -> Trace | None:
    """Returns None for a trainer whose epoch is not one pure function on one device."""
    call = _next_call(trainer) if trainer.n_devices == 1 else None
    return call and Trace(call.epoch.function, call.arguments)


def train_in_lockstep(lanes: Sequence[Lane], give_up: Callable[[Trainer, RunError], None]) -> None:
    """Takes trainers whose traces have one outline.

    Each has its lane for good. One that waits, has ended or has failed leaves it to a copy of another's state, so
    the program and its rounding stay the same whatever happens to the others.
    """
    program = lanes[0].trainer._devices.jit(
        side_by_side([lane.trace for lane in lanes]), compiler_options=small_network_options()
    )

    def take_epochs(moving: list[Stretch]) -> None:
        movers = [stretch.trainer for stretch in moving]
        calls = [_next_call(lane.trainer) if lane.trainer in movers else None for lane in lanes]
        stand_in = next(filter(None, calls))
        results = program([jax.tree.leaves((call or stand_in).arguments) for call in calls])
        for call, result in zip(calls, results, strict=True):
            if call:
                call.epoch.result = result

    drive(
        [Stretch(lane.trainer, lane.budget, ends_run=True, on_turn=lane.on_turn) for lane in lanes],
        take_epochs,
        lambda stretch, error: give_up(stretch.trainer, error),
    )


def _next_call(trainer: Trainer) -> FusedCall | None:
    if not isinstance(trainer, PolicyBasedTrainer):
        return None
    return trainer._experience.next_fused_call(trainer._learner, trainer.epoch, trainer._clock())
