"""Takes one or several trainers to a budget. They all save at the same steps, on every host."""

import signal
from collections.abc import Callable, Container, Sequence
from typing import TypeVar

from traxel.errors import RunError
from traxel.trainer.distributed import hosts
from traxel.trainer.running.signals import deferred_signals
from traxel.trainer.running.train_loop import Stretch
from traxel.trainer.storage.background import SaveError

Result = TypeVar("Result")


def drive(
    stretches: Sequence[Stretch],
    prepare: Callable[[list[Stretch]], None] = lambda moving: None,
    give_up: Callable[[Stretch, RunError], None] | None = None,
) -> None:
    """Those that are behind, as after a kill in mid-save, catch up first.

    Args:
      stretches: At least one.
      prepare: Is told which are about to advance.
      give_up: If given, is told of one that cannot go on, and the others do.
    """
    alive = list(stretches)

    def on_each(chosen: Sequence[Stretch], work: Callable[[Stretch], Result]) -> list[Result]:
        results = []
        for stretch in [stretch for stretch in chosen if stretch in alive]:
            try:
                with stretch.turn():
                    results.append(work(stretch))
            except RunError as error:
                if give_up is None or isinstance(error, SaveError):
                    raise
                alive.remove(stretch)
                give_up(stretch, error)
        return results

    def save(chosen: Sequence[Stretch], with_snapshots: Container[Stretch]) -> None:
        """No `model.pkl` moves until every one of them could resume from this step."""
        is_joint = len(chosen) > 1
        on_each(chosen, lambda stretch: stretch.start_save(stretch in with_snapshots, is_joint))
        if is_joint:
            on_each(chosen, Stretch.wait_for_save)
            on_each(chosen, Stretch.finish_joint_save)

    with deferred_signals() as signals:
        is_interrupted = False
        while not is_interrupted and (unfinished := [stretch for stretch in alive if not stretch.is_over]):
            least = min(stretch.trainer.epoch for stretch in unfinished)
            prepare(moving := [stretch for stretch in unfinished if stretch.trainer.epoch == least])
            wishes = dict(on_each(moving, lambda stretch: (stretch, stretch.advance())))
            wishers = [stretch for stretch, wish in wishes.items() if wish.to_snapshot]
            votes = any(wish.to_save for wish in wishes.values()), bool(wishers), bool(signals)
            to_save, to_snapshot, is_interrupted = hosts.any_says(*votes)
            if to_save or to_snapshot or is_interrupted:
                save(moving, wishers or (moving if to_snapshot else ()))  # The wish may be another host's.
            on_each(moving, Stretch.show_progress)
        if not is_interrupted and (is_interrupted := hosts.any_says(bool(signals))[0]):
            save(alive, with_snapshots=())
        if is_interrupted and not signals:
            signals.append(signal.SIGTERM)  # Another host got it.
        on_each(alive, lambda stretch: stretch.end(is_interrupted))
        hosts.wait_for_all()  # No host may read the folder, or leave, before the chief has written.
