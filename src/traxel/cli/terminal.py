"""What the user sees of a run: messages, a progress bar or plain lines, and a closing summary."""

import contextlib
import logging
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich import progress
from rich.console import Console
from rich.table import Column

from traxel.cli.printing import show, show_table, show_text
from traxel.results.groups import Group, estimates_by_point
from traxel.rl import PolicyBasedTrainer
from traxel.rl.phases.imagination import IMAGINED, imagined
from traxel.rl.tracking.metrics import AVG_RETURN
from traxel.supervised import Loop
from traxel.trainer import History, Trainer
from traxel.trainer.tracking.curves import EVAL, LOSS, RETURN, Curve, evaluated_curves, kind_of
from traxel.world_model.error_table import ErrorTable

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LINES = 5.0
_MAX_OWN_METRICS = 3


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            show(f"traxel: warning: {record.getMessage()}", to_stderr=True)
        else:
            show(record.getMessage())


@contextlib.contextmanager
def showing_messages() -> Iterator[None]:
    logger, handler = logging.getLogger("traxel"), _Messages()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


class ProgressDisplay:
    """Follows one run to its budget. The rate counts from the first step, which leaves out compiling."""

    def __init__(self, trainer: Trainer, final_step: int) -> None:
        self._trainer, self._final_step = trainer, final_step
        self._first: tuple[int, float] | None = None
        self._next_showing = 0.0
        self._bar = _start_bar(trainer.step, final_step) if sys.stdout.isatty() else None
        if self._bar is None:
            show(f"Training from step {trainer.step:,} to {final_step:,}.")

    def update(self) -> None:
        now, step = time.monotonic(), self._trainer.step
        n_imagined = None if step else self._trainer.phase_steps.get(IMAGINED)
        if n_imagined is None:
            self._first = self._first or (step, now)
        if now < self._next_showing and (step < self._final_step or n_imagined):
            return
        self._next_showing = now + (_SECONDS_BETWEEN_REDRAWS if self._bar else _SECONDS_BETWEEN_LINES)
        self._final_step = max(self._final_step, step)  # It is a guess if epochs vary in length.
        parts = [f"{step:,}/{self._final_step:,}"]
        if n_imagined:
            parts.append(f"imagined {n_imagined:,}/{self._trainer.settings['n_imagined_steps']:,}")
        elif self._first and step > self._first[0]:
            rate = (step - self._first[0]) / (now - self._first[1])
            parts += [f"{rate:,.0f} steps/s", f"{duration((self._final_step - step) / rate)} left"]
        status = "  ".join(parts + [f"{name} {value:.4g}" for name, value in headline_metrics(self._trainer)])
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step, description=status)
        else:
            show(f"step {status}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def show_summary(trainer: Trainer, seconds: float) -> None:
    rows = [(name, f"{value:.4g}") for name, value in headline_metrics(trainer)]
    for label, best in trainer.best_checkpoints.items():
        place = f"{trainer.output_dir}/checkpoints/{label}"
        rows.append((label, f"{best['metric']} {best['value']:.4g} at step {best['step']:,}, in {place}"))
    if n_imagined := trainer.phase_steps.get(IMAGINED):
        rows.append(("imagined steps", f"{n_imagined:,}, before step 0"))
    if trainer.stop_reason:
        rows.append(("stopped", trainer.stop_reason))
    rows.append(("folder", str(trainer.output_dir)))
    if trainer.settings["should_write_summaries"]:
        rows.append(("curves", f"tensorboard --logdir {shlex.quote(str(trainer.output_dir))}"))
    show_table(rows, f"Finished at step {trainer.step:,} in {duration(seconds)}, with seed {trainer.random_seed}.")
    step, errors = ErrorTable.last_in(trainer.history)
    show_errors(errors, step)


def show_errors(errors: ErrorTable, step: int) -> None:
    if errors:
        show_text("")
        show_table(errors.cells(), f"Mean squared error at step {step:,}. A ratio below 1 beats predicting no change.")


def final_scores(trainer: Trainer) -> dict[str, float]:
    return dict(headline_metrics(trainer)) | ErrorTable.last_in(trainer.history)[1].scores()


def show_group_summary(folder: Path, group: Group, scores: Mapping[str, Mapping[str, float]], seconds: float) -> None:
    """Takes the `final_scores` of the runs that have ended, by folder."""
    seeds = f"{group.first_seed} to {group.first_seed + group.n_seeds - 1}"
    title = f"Finished seeds {seeds} in {duration(seconds)}. `traxel plot` draws {folder}."
    show_estimates(estimates_by_point(group, scores), title)


def show_estimates(estimates: Mapping[str, Mapping[str, Mapping[str, float]]], title: str) -> None:
    rows = [("settings", "metric", "runs", "interquartile mean", "95% interval")]
    rows += [
        (point, metric, str(each["n_runs"]), f"{each['iqm']:.4g}", f"{each['low']:.4g} to {each['high']:.4g}")
        for point, metrics in estimates.items()
        for metric, each in metrics.items()
    ]
    show_table([row[not any(estimates) :] for row in rows], title)


def headline_metrics(trainer: Trainer) -> list[tuple[str, float]]:
    """Returns the latest loss or training return, and the evaluation's means, under short names."""
    history = trainer.history
    curves = _stock_curves(history) if isinstance(trainer, Loop | PolicyBasedTrainer) else _own_curves(history)
    return [(name, point[1]) for name, curve in curves.items() if (point := history.latest(*curve))]


def _own_curves(history: History) -> dict[str, Curve]:
    """A trainer of a new kind chooses its tags. A line has room for a few, of which losses say most."""
    tags = history.metrics_for_mode("train")
    trained = ([tag for tag in tags if "loss" in tag] or tags)[:_MAX_OWN_METRICS]
    evaluated = evaluated_curves(history)[:_MAX_OWN_METRICS]
    return {tag: ("train", tag) for tag in trained} | {" ".join(curve): curve for curve in evaluated}


def _stock_curves(history: History) -> dict[str, Curve]:
    curves = {"return": AVG_RETURN.curve}
    if not history.latest(*AVG_RETURN.curve):
        curves["imagined return"] = imagined(AVG_RETURN).curve
    for folder in history.modes:
        if kind_of(folder) == "train":
            curves[f"{folder.removesuffix('train')}loss"] = folder, LOSS
    held_out = [curve for curve in evaluated_curves(history) if kind_of(curve[0]) == EVAL]
    returns = [tag for _, tag in held_out if tag.startswith(RETURN)]
    for tag in returns:
        curves["eval return" + (f" at {tag.removeprefix(RETURN)}" if len(returns) > 1 else "")] = EVAL, tag
    return curves | {
        tag.replace("metrics/", f"{folder} ", 1): (folder, tag)
        for folder, tag in held_out
        if tag.startswith("metrics/")
    }


def _start_bar(step: int, final_step: int) -> progress.Progress:
    console = Console(soft_wrap=True)
    bar = progress.Progress(
        progress.BarColumn(bar_width=14),
        progress.TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
        console=console,
        refresh_per_second=4,
        redirect_stderr=sys.stderr.isatty(),
    )
    bar.add_task("compiling", total=final_step, completed=step)
    bar.start()
    console.show_cursor(True)  # A kill would leave it hidden.
    return bar


def duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole_seconds:02}"
