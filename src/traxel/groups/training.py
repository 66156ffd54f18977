"""Takes the runs of a group to their budgets, whichever front end builds them."""

import abc
import collections
import contextlib
import dataclasses
import gc
import logging
import resource
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from traxel import imports
from traxel._xla.vmapping import Trace
from traxel.errors import NonFiniteError, RunError, TraxelError, UsageError
from traxel.groups.grid import Choice, Point, make_grid
from traxel.results.curves import Points
from traxel.results.group_overview import overview_of, write_group_overview
from traxel.results.groups import Group, has_begun
from traxel.rl.trainer import PolicyBasedTrainer
from traxel.rl.vmapped_runs import trace_epoch, train_vmapped
from traxel.secrets import hidden_names, redact
from traxel.seeds import draw_seed
from traxel.trainer import Trainer
from traxel.trainer.checkpoints.reading import read_checkpoint
from traxel.trainer.distributed import hosts
from traxel.trainer.running.train_loop import TrainLoop
from traxel.trainer.settings import Budget
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import writable_by_chief
from traxel.trainer.storage.background import SaveError

logger = logging.getLogger(__name__)

FOLDERS_OF_EACH_RUN = ("snapshot_dir", "trajectory_dump_dir")
# A run that goes on keeps its own where these are left out, and a new seed would get today's defaults.
_KEPT_BY_A_RUN = (
    "model",
    "n_step_return",
    "loss",
    "double",
    "exploration_rate",
    "cql_weight",
    "normalize_rewards",
    "max_timestep_eval",
)


@dataclasses.dataclass(frozen=True)
class Member:
    """An open run. `on_turn` is called before its trainer does anything."""

    trainer: Trainer
    budget: Budget
    on_turn: Callable[[], None] = lambda: None
    hide_progress: Callable[[], None] = lambda: None
    end_progress: Callable[[], None] = lambda: None

    def train_loop(self) -> TrainLoop:
        loop = self.trainer.train_loop(self.budget)
        loop.on_turn = self.on_turn
        return loop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            self.end_progress()
        finally:
            self.trainer.__exit__(*exception)


class GroupTraining(abc.ABC):
    """Runs that can share a program train side by side, and the others in turn.

    `stored` is the folder's own group. Without a `first_seed` it takes that one's, or draws one. `sweeps` is what
    `group.json` says of the `axes`.
    """

    # Whether a point's seeds are sure to differ in nothing else, so that one trace serves them all.
    seeds_share_a_trace = False

    def __init__(
        self,
        folder: Path,
        stored: Group | None,
        first_seed: int | None,
        n_seeds: int,
        axes: Sequence[Sequence[Choice]],
        sweeps: list[str],
    ) -> None:
        self._folder, self._storage = folder, writable_by_chief(folder)
        if stored is None and layout.RECORD in self._storage.list(""):
            raise UsageError(f"{folder} holds a single run. Give a group an output_dir of its own.")
        if first_seed is None:
            first_seed = stored.first_seed if stored else hosts.gather(draw_seed())[0]
        if not (stored and stored.sweeps == sweeps):
            _refuse_secrets(axes)
        self._stored, self._grid = stored, make_grid(axes, n_seeds)
        self._seeds = range(first_seed, first_seed + n_seeds)
        members = {name: [f"{name}/seed_{seed}".removeprefix("/") for seed in self._seeds] for name in self._grid}
        self.group = Group(first_seed, n_seeds, sweeps, members)
        if stored:
            _refuse_leaving_out(folder, stored, self.group)
        self._owners: dict[tuple[str, Path], str] = {}
        self._first_of_point: dict[str, tuple[str, dict[str, Any]]] = {}
        self._has_begun = False
        self._failures: dict[str, TraxelError] = {}
        self._overviews: dict[str, dict[str, Points]] = {}

    def run(self) -> None:
        """Raises, once the others have ended, if any run could not go on."""
        # Each open run holds its lock and a few event files.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._check_stored_runs()
        families = collections.defaultdict(list)
        for name, point in self._grid.items():
            families[tuple(choice.binding for choice in point if type(choice.value) not in (int, float))].append(name)
        for names in families.values():
            self._train_family(names)
            for name in names:
                ended = [self._overviews.pop(run) for run in self.group.members[name] if run in self._overviews]
                write_group_overview(self._folder / name, ended)
        self._on_all_ended()
        if self._failures:
            listed = "".join(f"\n  {name}: {error}" for name, error in self._failures.items())
            raise RunError(f"{len(self._failures)} of the runs could not go on, and are left out:{listed}")

    @abc.abstractmethod
    def _make_member(self, name: str, point: Point, seed: int) -> Member:
        """Opens the run whose folder, inside the group's, is `name`."""

    def _on_begun(self) -> None:  # noqa: B027
        """The first run has been accepted, so the folder may be written to."""

    def _on_ended(self, name: str, trainer: Trainer) -> None:  # noqa: B027
        """A run has spent its budget."""

    def _on_all_ended(self) -> None:  # noqa: B027
        """Every run has ended or failed."""

    def _check_stored_runs(self) -> None:
        """Refuses settings that the group's runs cannot go on with, before a new run or a file takes them on.

        The runs of a point differ only in their seeds, so the one that has come furthest answers for them all.
        """
        with quietly(logging.ERROR):  # Each says what has changed when it is opened for good.
            for point, names in self.group.members.items() if self._stored else ():
                steps = [_saved_step(self._folder / name) for name in names]
                step, name, seed = max(zip(steps, names, self._seeds, strict=True))
                if not step:
                    continue
                try:
                    with self._make_checked(name, self._grid[point], seed):
                        pass
                except UsageError as error:
                    raise UsageError(f"{name}: {error}") from error

    def _make_checked(self, name: str, point: Point, seed: int) -> Member:
        with contextlib.ExitStack() as cleanup:
            member = cleanup.enter_context(self._make_member(name, point, seed))
            member.train_loop().check_budget()
            for setting in FOLDERS_OF_EACH_RUN:
                place = member.trainer.settings.get(setting)
                if place and (owner := self._owners.setdefault((setting, Path(place).resolve()), name)) != name:
                    raise UsageError(f"{setting} is {place}, as for {owner}. Give each run a folder of its own.")
            if isinstance(member.trainer, PolicyBasedTrainer):
                self._check_like_other_seeds(name, member.trainer)
            cleanup.pop_all()
        return member

    def _check_like_other_seeds(self, name: str, trainer: Trainer) -> None:
        own = {setting: trainer.settings.get(setting) for setting in _KEPT_BY_A_RUN}
        first, wanted = self._first_of_point.setdefault(name.rpartition("seed_")[0], (name, own))
        if others := [f"{setting}={value!r}" for setting, value in wanted.items() if value != own[setting]]:
            raise UsageError(f"It would differ from {first}, which has {', '.join(others)}. Set that for the group.")

    def _train_family(self, points: Sequence[str]) -> None:
        """Takes points that differ only in numbers. Their traces tell which of those set a shape."""
        waiting: dict[str, Member] = {}
        by_program: dict[object, dict[str, Trace]] = collections.defaultdict(dict)
        with contextlib.ExitStack() as cleanup:
            cleanup.push(lambda *exception: _close_all(waiting, exception))
            for point in points:
                trace = None
                for name, seed in zip(self.group.members[point], self._seeds, strict=True):
                    waiting |= self._open(name, self._grid[point], seed)
                    if name not in waiting:
                        continue
                    if not (trace and self.seeds_share_a_trace):
                        trace = trace_epoch(waiting[name].train_loop())
                    if trace:
                        by_program[trace.outline][name] = trace
                    else:
                        self._train_alone(name, waiting.pop(name))
                        gc.collect()  # A trainer is full of cycles, and may hold most of the memory.
            for traces in by_program.values():
                if len(traces) > 1:
                    self._train_together({name: waiting[name] for name in traces}, traces)
                else:
                    (name,) = traces
                    self._train_alone(name, waiting.pop(name))

    def _open(self, name: str, point: Point, seed: int) -> dict[str, Member]:
        """A mistake in the first run ends the group. One that shows only later must not cost the other runs."""
        try:
            member = self._make_checked(name, point, seed)
        except UsageError as error:
            if not self._has_begun or hosts.count() > 1:
                raise
            self._give_up(name, error)
            return {}
        if not self._has_begun:
            self._has_begun = True
            with contextlib.ExitStack() as cleanup:
                cleanup.push(member)
                self._on_begun()
                if self.group != self._stored:
                    self.group.write(self._storage)
                cleanup.pop_all()
        return {name: member}

    def _train_alone(self, name: str, member: Member) -> None:
        logger.info("Run %s:", name)
        member.on_turn()
        try:
            with member:
                member.trainer.run_until(member.budget.steps, member.budget.n_epochs)
            self._note_ended(name, member.trainer)
        except RunError as error:
            if isinstance(error, SaveError) or (hosts.count() > 1 and not isinstance(error, NonFiniteError)):
                raise
            self._give_up(name, error)

    def _train_together(self, members: dict[str, Member], traces: dict[str, Trace]) -> None:
        first, *others = members
        logger.info("Training %d runs in one program. The progress is that of %s.", len(members), first)
        for name in others:
            members[name].hide_progress()
        names = {member.train_loop(): name for name, member in members.items()}
        try:
            train_vmapped(
                {loop: traces[name] for loop, name in names.items()},
                lambda loop, error: self._give_up(names[loop], error),
            )
        finally:
            members[first].end_progress()
        for name, member in members.items():
            if name not in self._failures:
                self._note_ended(name, member.trainer)

    def _note_ended(self, name: str, trainer: Trainer) -> None:
        if trainer.settings["should_write_summaries"] and hosts.is_chief():
            self._overviews[name] = overview_of(trainer)
        self._on_ended(name, trainer)

    def _give_up(self, name: str, error: TraxelError) -> None:
        self._failures[name] = error
        logger.warning("%s: %s The other runs go on.", name, error)


@contextlib.contextmanager
def quietly(level: int) -> Iterator[None]:
    """Holds back Traxel's messages below this level, but for the announcements of imports, which come only once."""
    root = logging.getLogger("traxel")
    before = root.level, imports.logger.level
    imports.logger.setLevel(imports.logger.getEffectiveLevel())
    root.setLevel(max(level, root.getEffectiveLevel()))
    try:
        yield
    finally:
        root.setLevel(before[0])
        imports.logger.setLevel(before[1])


def _close_all(members: dict[str, Member], exception: tuple[Any, ...]) -> None:
    """Each is told of the exception, so that none saves as if it had ended well."""
    with contextlib.ExitStack() as closing:
        for member in members.values():
            closing.callback(member.__exit__, *exception)


def _saved_step(run: Path) -> int:
    try:
        return read_checkpoint(run).step
    except UsageError:  # It has not begun; or it is damaged, and fails alone.
        return 0


def _refuse_secrets(axes: Sequence[Sequence[Choice]]) -> None:
    for choice in [choice for axis in axes for choice in axis]:
        if names := hidden_names(redact(choice.value, choice.name), choice.name):
            raise UsageError(
                f"The sweep of {choice.name} holds a secret ({', '.join(names)}), and swept values name folders. "
                "Set it outside the sweep."
            )


def _refuse_leaving_out(folder: Path, stored: Group, group: Group) -> None:
    """`plot` and `evaluate` would no longer find such runs."""
    if left_out := [name for name in sorted({*stored.folders()} - {*group.folders()}) if has_begun(folder, name)]:
        sweeps = f" and the sweeps {'; '.join(redact(stored.sweeps))}" if stored.sweeps else ""
        raise UsageError(
            f"These seeds and sweeps leave out {len(left_out)} of the runs in {folder}, such as {left_out[0]}. It has "
            f"{stored.n_seeds} seeds from {stored.first_seed}{sweeps}. Give those or more, or a new output_dir, "
            "or move such runs out of the folder."
        )
