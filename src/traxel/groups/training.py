"""Takes the runs of a group to their budgets, whichever front end builds them."""

import collections
import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from traxel.errors import RunError, TraxelError, UsageError
from traxel.groups.grid import Choice, Point, make_grid
from traxel.groups.members import FOLDERS_OF_EACH_RUN, Maker, Member, quietly
from traxel.groups.runner import Runner
from traxel.results.curves import Points
from traxel.results.group_overview import overview_of, write_group_overview
from traxel.results.groups import Group, has_begun
from traxel.rl.trainer import PolicyBasedTrainer
from traxel.rl.vmapped_runs import Programs
from traxel.secrets import hidden_names, redact
from traxel.seeds import draw_seed
from traxel.trainer import Trainer
from traxel.trainer.checkpoints.reading import read_checkpoint
from traxel.trainer.distributed import hosts
from traxel.trainer.storage import layout
from traxel.trainer.storage.backends import writable_by_chief

logger = logging.getLogger(__name__)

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


class GroupTraining:
    """Runs that can share a program train side by side, and the others in turn.

    `stored` is the folder's own group. Without a `first_seed` it takes that one's, or draws one. `sweeps` is what
    `group.json` says of the `axes`.
    """

    def __init__(
        self,
        maker: Maker,
        folder: Path,
        stored: Group | None,
        first_seed: int | None,
        n_seeds: int,
        axes: Sequence[Sequence[Choice]],
        sweeps: list[str],
    ) -> None:
        self._maker, self._folder, self._storage = maker, folder, writable_by_chief(folder)
        if stored is None and layout.RECORD in self._storage.list(""):
            raise UsageError(f"{folder} holds a single run. Give a group an output_dir of its own.")
        if first_seed is None:
            first_seed = stored.first_seed if stored else hosts.gather(draw_seed())[0]
        if not (stored and stored.sweeps == sweeps):
            refuse_secrets(axes)
        self._stored, self._grid = stored, make_grid(axes, n_seeds)
        self._seeds = range(first_seed, first_seed + n_seeds)
        members = {name: [f"{name}/seed_{seed}".removeprefix("/") for seed in self._seeds] for name in self._grid}
        self.group = Group(first_seed, n_seeds, sweeps, members)
        self._runs = {
            name: (self._grid[point], seed)
            for point, names in members.items()
            for name, seed in zip(names, self._seeds, strict=True)
        }
        if stored:
            _refuse_leaving_out(folder, stored, self.group)
        self._owners: dict[tuple[str, Path], str] = {}
        self._first_of_point: dict[str, tuple[str, dict[str, Any]]] = {}
        self._has_begun = False
        self._failures: dict[str, TraxelError] = {}
        self._overviews: dict[str, dict[str, Points]] = {}

    def run(self) -> None:
        """Raises, once the others have ended, if any run could not go on."""
        self._check_stored_runs()
        families = collections.defaultdict(list)
        for name, point in self._grid.items():
            families[tuple(choice.binding for choice in point if type(choice.value) not in (int, float))].append(name)
        for names in families.values():
            with Runner(
                self._open, self._note_ended, self._give_up, Programs(), self._maker.seeds_share_a_trace
            ) as runner:
                runner.train([self.group.members[name] for name in names])
            for name in names:
                ended = [self._overviews.pop(run) for run in self.group.members[name] if run in self._overviews]
                write_group_overview(self._folder / name, ended)
        self._on_all_ended()
        if self._failures:
            listed = "".join(f"\n  {name}: {error}" for name, error in self._failures.items())
            raise RunError(f"{len(self._failures)} of the runs could not go on, and are left out:{listed}")

    def _on_begun(self) -> None:
        """The first run has been accepted, so the folder may be written to."""

    def _on_ended(self, name: str, trainer: Trainer) -> None:
        """A run has spent its budget."""

    def _on_all_ended(self) -> None:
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
            member = cleanup.enter_context(self._maker.make(name, point, seed))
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

    def _open(self, name: str) -> Member | None:
        """A mistake in the first run ends the group. One that shows only later must not cost the other runs."""
        try:
            with quietly(logging.WARNING if self._has_begun else logging.NOTSET):
                member = self._make_checked(name, *self._runs[name])
        except UsageError as error:
            if not self._has_begun or hosts.count() > 1:
                raise
            self._give_up(name, error)
            return None
        if not self._has_begun:
            self._has_begun = True
            with contextlib.ExitStack() as cleanup:
                cleanup.push(member)
                self._on_begun()
                if self.group != self._stored:
                    self.group.write(self._storage)
                cleanup.pop_all()
        return member

    def _note_ended(self, name: str, member: Member) -> None:
        trainer = member.trainer
        if trainer.settings["should_write_summaries"] and hosts.is_chief():
            self._overviews[name] = overview_of(trainer)
        self._on_ended(name, trainer)

    def _give_up(self, name: str, error: TraxelError) -> None:
        self._failures[name] = error
        logger.warning("%s: %s The other runs go on.", name, error)


def _saved_step(run: Path) -> int:
    try:
        return read_checkpoint(run).step
    except UsageError:  # It has not begun; or it is damaged, and fails alone.
        return 0


def refuse_secrets(axes: Sequence[Sequence[Choice]]) -> None:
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
