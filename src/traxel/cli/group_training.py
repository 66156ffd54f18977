"""Trains several seeds, at each point of a grid."""

import argparse
import collections
import contextlib
import gc
import itertools
import logging
import resource
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin

from traxel.cli import terminal
from traxel.cli.configured_run import ConfiguredRun, read_run_config, write_config
from traxel.cli.gin_config import writing
from traxel.cli.gin_config.bindings import Config, Source
from traxel.cli.sweeps import Point, read_grid
from traxel.errors import NonFiniteError, RunError, TraxelError, UsageError
from traxel.results.groups import Group
from traxel.rl.lanes import Trace
from traxel.rl.lockstep import Lane, trace_epoch, train_in_lockstep
from traxel.seeds import draw_seed
from traxel.settings import checks
from traxel.trainer import Trainer, hosts
from traxel.trainer.checkpoints import layout
from traxel.trainer.checkpoints.background import SaveError
from traxel.trainer.checkpoints.storage import writable_by_chief
from traxel.trainer.settings import Budget

logger = logging.getLogger(__name__)

_ONE_FOR_EACH_RUN = ("snapshot_dir", "trajectory_dump_dir")


class _Member(ConfiguredRun):
    """Keeps its trainer open for the group to run."""

    def __init__(self, config: Config, entry_point: str, point: Point) -> None:
        super().__init__(config, entry_point)
        self._point = point

    def bind_point(self) -> None:
        """gin has one config for all, and a configurable may be called whenever the trainer traces something."""
        for choice in self._point:
            gin.bind_parameter(choice.key, choice.value)

    def train(self, trainer: Trainer, steps: int | None, n_epochs: int | None) -> None:
        self.budget = Budget(steps, n_epochs)


class GroupTraining:
    """Runs that can share a program train side by side, and the others in turn. `stored` is the folder's own group."""

    def __init__(self, entry_point: str, folder: Path, flags: argparse.Namespace, stored: Group | None) -> None:
        self._entry_point, self._folder, self._flags = entry_point, folder, flags
        self._storage = writable_by_chief(folder)
        if stored is None and layout.RECORD in self._storage.list(""):
            raise UsageError(f"{folder} holds a single run. Give a group an output_dir of its own.")
        sweeps = flags.sweep or (stored.sweeps if stored else [])
        n_seeds = checks.check_count(
            "--n_seeds", (stored.n_seeds if stored else 1) if flags.n_seeds is None else flags.n_seeds
        )
        config = read_run_config(entry_point, folder, flags.config_file, flags.config)
        first_seed = _bound_seed(config)
        if first_seed is None:
            first_seed = stored.first_seed if stored else hosts.gather(draw_seed())[0]
        in_force = config.in_force()
        self._config_text = writing.config_text(
            config.imports, writing.as_bindings({key: b.value for key, b in in_force.items()})
        )
        self._own_folders = [
            b for key, b in in_force.items() if key[2] in _ONE_FOR_EACH_RUN and isinstance(b.value, str)
        ]
        self._grid = read_grid(sweeps, config.imports, n_seeds)
        for choice in next(iter(self._grid.values())):
            if (bound := in_force.get(choice.key)) and bound.source is Source.COMMAND_LINE:
                raise UsageError(f"{bound.place} would be ignored, because {bound.name} is swept. Leave one out.")
        self._seeds = range(first_seed, first_seed + n_seeds)
        members = {name: [f"{name}/seed_{seed}".removeprefix("/") for seed in self._seeds] for name in self._grid}
        self._group = Group(first_seed, n_seeds, list(sweeps), members)
        if dropped := stored and set(stored.folders()).difference(self._group.folders()):
            logger.warning(
                "%d earlier runs, such as %s, stay in their folders but leave the group.", len(dropped), min(dropped)
            )
        self._has_begun = False
        self._ended: dict[str, Any] = {}
        self._failures: dict[str, TraxelError] = {}

    def run(self) -> None:
        start_time = time.monotonic()
        # Each open run holds its lock and a few event files.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        families = collections.defaultdict(list)
        for name, point in self._grid.items():
            families[tuple(choice.binding for choice in point if type(choice.value) not in (int, float))].append(name)
        for names in families.values():
            self._train_family(names)
        scores = {
            point: [self._ended[name] for name in names if name in self._ended]
            for point, names in self._group.members.items()
        }
        terminal.show_group_summary(self._folder, scores, self._seeds, time.monotonic() - start_time)
        if self._failures:
            listed = "".join(f"\n  {name}: {error}" for name, error in self._failures.items())
            raise RunError(f"{len(self._failures)} of the runs could not go on, and are left out above:{listed}")

    def _train_family(self, points: Sequence[str]) -> None:
        """Takes points that differ only in numbers. Their traces tell which of those set a shape."""
        waiting: dict[str, tuple[Trainer, _Member]] = {}
        by_program: dict[object, dict[str, Trace]] = collections.defaultdict(dict)
        try:
            for point in points:
                trace = None
                for name, seed in zip(self._group.members[point], self._seeds, strict=True):
                    waiting |= self._open(name, self._grid[point], seed)
                    if name in waiting and (trace := trace or trace_epoch(waiting[name][0])):
                        by_program[trace.outline][name] = trace
                    elif name in waiting:
                        self._train_alone(name, *waiting.pop(name))
                        gc.collect()  # A trainer is full of cycles, and may hold most of the memory.
            for traces in by_program.values():
                if len(traces) > 1:
                    self._train_together({name: waiting[name] for name in traces}, traces)
                else:
                    (name,) = traces
                    self._train_alone(name, *waiting[name])
        finally:
            with contextlib.ExitStack() as closing:
                for part in itertools.chain(*waiting.values()):
                    closing.callback(part.close)  # type: ignore[attr-defined]

    def _open(self, name: str, point: Point, seed: int) -> dict[str, tuple[Trainer, _Member]]:
        """A mistake in the first run ends the command. One that shows only later must not cost the other runs."""
        flags, own = self._flags, [f"{b.name} = {f'{b.value}/{name}'!r}" for b in self._own_folders]
        bindings = [
            *flags.config,
            *own,
            *(choice.binding for choice in point),
            f"{self._entry_point}.random_seed = {seed}",
        ]
        try:
            member = _Member(
                read_run_config(self._entry_point, self._folder, flags.config_file, bindings), self._entry_point, point
            )
            with terminal.only_warnings(applies=self._has_begun):
                trainer = member.run(self._folder / name)
        except UsageError as error:
            if not self._has_begun or hosts.count() > 1:
                raise
            self._give_up(name, error)
            return {}
        if not self._has_begun:
            self._has_begun = True
            write_config(self._storage, self._config_text)
            self._group.write(self._storage)
        return {name: (trainer, member)}

    def _train_alone(self, name: str, trainer: Trainer, member: _Member) -> None:
        logger.info("Run %s:", name)
        member.bind_point()
        try:
            with trainer, contextlib.closing(member):
                trainer.run_until(member.budget.steps, member.budget.n_epochs)
            self._ended[name] = terminal.headline_metrics(trainer)
        except RunError as error:
            if isinstance(error, SaveError) or (hosts.count() > 1 and not isinstance(error, NonFiniteError)):
                raise
            self._give_up(name, error)

    def _train_together(self, members: dict[str, tuple[Trainer, _Member]], traces: dict[str, Trace]) -> None:
        (first, (_, leader)), *_ = members.items()
        logger.info("Training %d runs in one program. The progress is that of %s.", len(members), first)
        names = {trainer: name for name, (trainer, _) in members.items()}
        for _, member in members.values():
            member.shows_progress = member is leader
        lanes = [
            Lane(trainer, member.budget, traces[name], member.bind_point) for name, (trainer, member) in members.items()
        ]
        with contextlib.closing(leader):
            train_in_lockstep(lanes, lambda trainer, error: self._give_up(names[trainer], error))
        self._ended |= {
            name: terminal.headline_metrics(each) for each, name in names.items() if name not in self._failures
        }

    def _give_up(self, name: str, error: TraxelError) -> None:
        self._failures[name] = error
        logger.warning("%s: %s The other runs go on.", name, error)


def _bound_seed(config: Config) -> int | None:
    seeds = [
        b.value for key, b in config.in_force().items() if key[2] == "random_seed" and key[1].startswith("traxel.")
    ]
    return checks.optional(checks.check_natural)("random_seed", seeds[-1] if seeds else None)
