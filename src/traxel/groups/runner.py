"""Trains several runs: side by side if they can share a program, and otherwise in turn."""

import collections
import contextlib
import dataclasses
import gc
import logging
import math
import resource
from collections.abc import Callable, Sequence
from typing import Any, Self

from traxel._xla.vmapping import Trace
from traxel.errors import NonFiniteError, RunError
from traxel.groups.members import Member
from traxel.rl.vmapped_runs import Programs, trace_epoch, train_vmapped
from traxel.trainer.distributed import hosts
from traxel.trainer.settings import Budget
from traxel.trainer.storage.background import SaveError

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Runner:
    """Runs that share a program stay open until it is left, so that they can be trained further.

    Attributes:
      open_run: Opens a run by its name, or returns None for one that is left out.
      on_ended: A run has spent its share of the budget.
      give_up: A run cannot go on.
    """

    open_run: Callable[[str], Member | None]
    on_ended: Callable[[str, Member], None]
    give_up: Callable[[str, RunError], None]
    programs: Programs
    seeds_share_a_trace: bool
    _open: dict[str, tuple[Member, Trace]] = dataclasses.field(default_factory=dict)

    def __enter__(self) -> Self:
        # Each open run holds its lock and a few event files.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        return self

    def __exit__(self, *exception: Any) -> None:
        """Each is told of the exception, so that none saves as if it had ended well."""
        with contextlib.ExitStack() as closing:
            for member, _ in self._open.values():
                closing.callback(member.__exit__, *exception)

    def train(self, points: Sequence[Sequence[str]], share: float = 1) -> None:
        """Takes the runs of each point to that share of their budget. Their traces tell which numbers set a shape."""
        by_program = collections.defaultdict(list)
        for names in points:
            trace = None
            for name in names:
                if name not in self._open and (member := self.open_run(name)):
                    with contextlib.ExitStack() as unless_kept:
                        unless_kept.push(member)
                        trace = trace if trace and self.seeds_share_a_trace else trace_epoch(member.train_loop())
                        unless_kept.pop_all()
                    if trace:
                        self._open[name] = member, trace
                    else:
                        self._train_alone(name, _with_share(member, share))
                        del member
                        gc.collect()  # A trainer is full of cycles, and may hold most of the memory.
                if name in self._open:
                    by_program[self._open[name][1].outline].append(name)
        for names in by_program.values():
            if len(names) > 1:
                self._train_together(names, share)
            else:
                self._train_alone(names[0], _with_share(self._open.pop(names[0])[0], share))

    def _train_alone(self, name: str, member: Member) -> None:
        logger.info("Run %s:", name)
        member.on_turn()
        try:
            with member:
                member.train()
                self.on_ended(name, member)
        except RunError as error:
            if isinstance(error, SaveError) or (hosts.count() > 1 and not isinstance(error, NonFiniteError)):
                raise
            self.give_up(name, error)

    def _train_together(self, names: list[str], share: float) -> None:
        members = {name: _with_share(self._open[name][0], share) for name in names}
        logger.info("Training %d runs in one program. The progress is that of %s.", len(names), names[0])
        for name in names[1:]:
            members[name].hide_progress()
        by_loop = {member.train_loop(): name for name, member in members.items()}

        def give_up(loop: Any, error: RunError) -> None:
            names.remove(by_loop[loop])
            self.give_up(by_loop[loop], error)

        first = members[names[0]]
        try:
            train_vmapped({loop: self._open[name][1] for loop, name in by_loop.items()}, self.programs, give_up)
        finally:
            first.end_progress()
        for name in names:
            self.on_ended(name, members[name])


def _with_share(member: Member, share: float) -> Member:
    totals = (total and math.ceil(share * total) for total in dataclasses.astuple(member.budget))
    return dataclasses.replace(member, pause=Budget(*totals) if share < 1 else None)
