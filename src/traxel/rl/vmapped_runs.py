"""Trains several runs side by side, in one vmapped program."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax

from traxel._xla.options import small_network_options
from traxel._xla.switch import is_plain_jax
from traxel._xla.vmapping import SharedProgram, Trace
from traxel.models.model import Tree
from traxel.rl.experience.experience import FusedCall
from traxel.rl.trainer import PolicyBasedTrainer
from traxel.trainer import Trainer
from traxel.trainer.distributed.compiled import Compiled
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.running.overrides import overrides
from traxel.trainer.running.together import GiveUp, run_together
from traxel.trainer.running.train_loop import TrainLoop


def trace_epoch(loop: TrainLoop) -> Trace | None:
    """Returns None for a trainer whose epoch is not one pure function on one device, and in plain JAX."""
    call = None if is_plain_jax() else _next_call(loop)
    return call and Trace(call.epoch.function, call.arguments)


class Programs:
    """Keeps vmapped programs for later runs, which then compile nothing if only the same numbers differ.

    Attributes:
      varying: The places of the numbers that have differed so far, by how many numbers a trace has. It bears on the
        rounding, so runs resume exactly only with what they began with.
    """

    def __init__(self) -> None:
        self.varying: dict[int, list[int]] = {}
        self._compiled: dict[SharedProgram, Compiled] = {}

    def for_runs(self, traces: Sequence[Trace], devices: Devices) -> Callable[[list[Tree]], list[Tree]]:
        """Returns a function from each run's arguments to its results."""
        program = SharedProgram.of(traces, self.varying.get(n_numbers := len(traces[0].numbers), ()))
        self.varying[n_numbers] = program.varying
        if program not in self._compiled:
            self._compiled[program] = devices.jit(program.function(traces[0]), compiler_options=small_network_options())
        compiled, numbers = self._compiled[program], program.numbers(traces)

        def call(runs: list[Tree]) -> list[Tree]:
            results = compiled(numbers, list(map(jax.tree.leaves, runs)))
            return [trace.result_structure.unflatten(leaves) for trace, leaves in zip(traces, results, strict=True)]

        return call


def train_vmapped(traces: Mapping[TrainLoop, Trace], programs: Programs, give_up: GiveUp) -> None:
    """Takes runs whose traces have one outline. Each epoch is computed for all of them before any takes its turn.

    Each has its place in the batch for good. One that waits, has ended or has failed leaves it to a copy of another's
    state, so the program and its rounding stay the same whatever happens to the others.
    """
    loops = list(traces)
    program = programs.for_runs(list(traces.values()), cast(Trainer, loops[0].trainer).devices)

    def compute_epochs(moving: list[TrainLoop]) -> None:
        calls = [_next_call(loop) if loop in moving else None for loop in loops]
        calls = [None if call and call.epoch.runs_alone else call for call in calls]
        if (stand_in := next(filter(None, calls), None)) is None:
            return
        for loop in moving:
            loop.start_timing()
        results = program([(call or stand_in).arguments for call in calls])
        for call, result in zip(calls, results, strict=True):
            if call:
                call.epoch.offer(call.arguments, result)

    run_together(loops, compute_epochs, give_up)


def _next_call(loop: TrainLoop) -> FusedCall | None:
    trainer = loop.trainer
    if not isinstance(trainer, PolicyBasedTrainer) or trainer.n_devices > 1 or overrides(trainer, Trainer, "run_until"):
        return None
    return trainer.next_fused_call(loop.clock())
