"""Takes one or several trainers to a budget. They all save at the same steps, on every host."""

import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence

from traxel.errors import RunError
from traxel.trainer import hosts
from traxel.trainer.checkpoints.background import SaveError
from traxel.trainer.signals import deferred_signals
from traxel.trainer.stretch import Stretch, Wish


def drive(
    stretches: Sequence[Stretch],
    prepare: Callable[[list[Stretch]], None] = lambda moving: None,
    give_up: Callable[[Stretch, RunError], None] | None = None,
) -> None:
    """Those that are behind, as after a kill between their saves, catch up first.

    Args:
      stretches: At least one.
      prepare: Is told which are about to advance.
      give_up: If given, is told of one that cannot go on, and the others do.
    """
    alive = list(stretches)

    @contextlib.contextmanager
    def guarding(stretch: Stretch) -> Iterator[None]:
        try:
            with stretch.unusable_on_failure():
                yield
        except RunError as error:
            if give_up is None or isinstance(error, SaveError):
                raise
            alive.remove(stretch)
            give_up(stretch, error)

    with deferred_signals() as signals:
        is_interrupted = False
        while not is_interrupted and (unfinished := [stretch for stretch in alive if not stretch.is_over]):
            least = min(stretch.trainer.epoch for stretch in unfinished)
            prepare(moving := [stretch for stretch in unfinished if stretch.trainer.epoch == least])
            wishes = [Wish(False, False)]
            for stretch in moving:
                with guarding(stretch):
                    wishes.append(stretch.advance())
            to_save, to_snapshot, is_interrupted = hosts.any_says(*map(any, zip(*wishes, strict=True)), bool(signals))
            for stretch in filter(alive.__contains__, moving):
                with guarding(stretch):
                    stretch.follow(Wish(to_save or is_interrupted, to_snapshot))
        is_late = not is_interrupted and hosts.any_says(bool(signals))[0]
        if (is_interrupted or is_late) and not signals:
            signals.append(signal.SIGTERM)  # Another host got it.
        for stretch in list(alive):
            with guarding(stretch):
                stretch.end(is_interrupted or is_late, must_save=is_late)
        hosts.any_says(False)  # No host may read the folder, or leave, before the chief has written.
