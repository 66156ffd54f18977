"""Takes one or several trainers to their budgets. They all save at the same steps, on every host."""

import contextlib
import functools
import signal
from collections.abc import Callable, Container, Sequence

from traxel.errors import RunError
from traxel.trainer.distributed import hosts
from traxel.trainer.running.signals import deferred_signals
from traxel.trainer.running.train_loop import Interrupted, SaveRequest, TrainLoop
from traxel.trainer.storage.background import SaveError

GiveUp = Callable[[TrainLoop, RunError], None]


def run_together(
    loops: Sequence[TrainLoop],
    prepare: Callable[[list[TrainLoop]], None] = lambda moving: None,
    give_up: GiveUp | None = None,
) -> None:
    """Those that are behind, as after a kill in mid-save, catch up first.

    Args:
      loops: At least one.
      prepare: Is told which are about to take an epoch.
      give_up: If given, is told of one that cannot go on, and the others do.
    """
    signals: list[int] = []
    turns = _Turns(loops, give_up, signals)
    with contextlib.ExitStack() as cleanup:
        for loop in loops:
            cleanup.enter_context(loop.running(functools.partial(_Turns([loop], None, signals).end_step, [loop])))
        cleanup.enter_context(deferred_signals(signals))
        is_interrupted = False
        try:
            turns.take(loops, TrainLoop.begin)
            while unfinished := [loop for loop in turns.alive if not loop.is_over]:
                least = min(loop.trainer.epoch for loop in unfinished)
                prepare(moving := [loop for loop in unfinished if loop.trainer.epoch == least])
                turns.take(moving, TrainLoop.take_epoch)
                turns.end_step(moving)
            if is_interrupted := hosts.any_says(bool(signals))[0]:
                turns.save(turns.alive, with_snapshots=(), waits=True)
        except Interrupted:
            is_interrupted = True
        if is_interrupted and not signals:
            signals.append(signal.SIGTERM)  # Another host got it.
        turns.take(loops, lambda loop: loop.end(is_interrupted))
        if is_interrupted:
            turns.take(turns.alive[:1], TrainLoop.report_interruption)
        hosts.wait_for_all()  # No host may read the folder, or leave, before the chief has written.


class _Turns:
    """Lets each loop do a thing in turn, and leaves out those that have failed."""

    def __init__(self, loops: Sequence[TrainLoop], give_up: GiveUp | None, signals: Sequence[int]) -> None:
        self.alive, self._give_up, self._signals = list(loops), give_up, signals

    def take(self, loops: Sequence[TrainLoop], work: Callable[[TrainLoop], None]) -> None:
        for loop in self._living(loops):
            try:
                with loop.turn():
                    work(loop)
            except RunError as error:
                if self._give_up is None or isinstance(error, SaveError):
                    raise
                self.alive.remove(loop)
                self._give_up(loop, error)

    def end_step(self, loops: Sequence[TrainLoop]) -> None:
        """The clock and signals have a say in saving, so the hosts vote."""
        loops = self._living(loops)
        asking = [loop for loop in loops if loop.wants_snapshot]
        is_signalled = bool(self._signals) and all(loop.can_be_interrupted for loop in loops)
        votes = any(loop.wants_save for loop in loops), bool(asking), is_signalled
        to_save, to_snapshot, is_interrupted = hosts.any_says(*votes)
        if to_save or to_snapshot or is_interrupted:
            with_snapshots = asking or (loops if to_snapshot else ())  # Another host may have asked.
            self.save(loops, with_snapshots, waits=is_interrupted or all(loop.is_over for loop in loops))
        self.take(loops, TrainLoop.report_progress)
        if is_interrupted:
            raise Interrupted

    def save(self, loops: Sequence[TrainLoop], with_snapshots: Container[TrainLoop], waits: bool) -> None:
        """No `model.pkl` moves until every one of them could resume from this step."""
        is_joint = len(loops) > 1
        self.take(loops, lambda loop: loop.save(SaveRequest(loop in with_snapshots, is_joint, waits and not is_joint)))
        if is_joint:
            self.take(loops, TrainLoop.wait_for_save)
            self.take(loops, TrainLoop.publish_save)

    def _living(self, loops: Sequence[TrainLoop]) -> list[TrainLoop]:
        return [loop for loop in loops if loop in self.alive]
