"""Trains several runs side by side, in one vmapped program."""

from collections.abc import Mapping

import jax

from traxel._xla.options import small_network_options
from traxel._xla.switch import is_plain_jax
from traxel._xla.vmapping import Trace, side_by_side
from traxel.rl.experience.experience import FusedCall
from traxel.rl.trainer import PolicyBasedTrainer
from traxel.trainer import Trainer
from traxel.trainer.running.overrides import overrides
from traxel.trainer.running.together import GiveUp, run_together
from traxel.trainer.running.train_loop import TrainLoop


def trace_epoch(loop: TrainLoop) -> Trace | None:
    """Returns None for a trainer whose epoch is not one pure function on one device, and in plain JAX."""
    call = None if is_plain_jax() else _next_call(loop)
    return call and Trace(call.epoch.function, call.arguments)


def train_vmapped(traces: Mapping[TrainLoop, Trace], give_up: GiveUp) -> None:
    """Takes runs whose traces have one outline. Each epoch is computed for all of them before any takes its turn.

    Each has its place in the batch for good. One that waits, has ended or has failed leaves it to a copy of another's
    state, so the program and its rounding stay the same whatever happens to the others.
    """
    loops = list(traces)
    first = loops[0].trainer
    assert isinstance(first, PolicyBasedTrainer)
    program = first.devices.jit(side_by_side(list(traces.values())), compiler_options=small_network_options())

    def compute_epochs(moving: list[TrainLoop]) -> None:
        calls = [_next_call(loop) if loop in moving else None for loop in loops]
        calls = [None if call and call.epoch.runs_alone else call for call in calls]
        if (stand_in := next(filter(None, calls), None)) is None:
            return
        results = program([jax.tree.leaves((call or stand_in).arguments) for call in calls])
        for call, result in zip(calls, results, strict=True):
            if call:
                call.epoch.offer(call.arguments, result)

    run_together(loops, compute_epochs, give_up)


def _next_call(loop: TrainLoop) -> FusedCall | None:
    trainer = loop.trainer
    if not isinstance(trainer, PolicyBasedTrainer) or trainer.n_devices > 1 or overrides(trainer, Trainer, "run_until"):
        return None
    return trainer.next_fused_call(loop.clock())
