"""Weights & Biases as a tracker."""

import html
import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from traxel.errors import RunError, import_extra
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.trainer.trackers.tracker import SUFFIXES, Point, Setting, Status, TrackedRun, Tracker

_LAST_STEPS = "_traxel_last_steps"
_FLUSH_SECONDS = 0.05
_MAX_BINS = 512
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}

# The system monitor would ask a cloud's metadata address, and the command line and the console may show a secret.
_NOTHING_BUT_THE_RUN = {
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_code": True,
    "disable_git": True,
    "console": "off",
    "silent": True,
}


@documented()
class WandB(Tracker):
    """Logs to Weights & Biases, with the run's step as each chart's x axis. It needs the `wandb` extra.

    An argument that is None is left to W&B, which reads variables such as `WANDB_PROJECT` and `WANDB_API_KEY`.

    Args:
      project: The project that the run goes to.
      entity: The user or team that owns the project.
      name: The tracked run's name. None means that of the run's folder.
      group: The group in W&B. None means the name of its group's folder, if the run is in one.
      tags: Tags for the tracked run.
      mode: 'online', or 'offline' to leave files for `wandb sync`. None means `WANDB_MODE`, or else 'online'.
      dir: The folder in which W&B makes its `wandb/`. None means `WANDB_DIR`, or else the working directory.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: str | None = None,
        dir: PathLike | None = None,
        timeout_seconds: float = 30.0,
    ) -> None:
        super().__init__(timeout_seconds)
        texts = {"project": project, "entity": entity, "name": name, "group": group}
        self._options: dict[str, Any] = {
            **{key: checks.text(f"WandB's {key}", text) for key, text in texts.items() if text is not None},
            "tags": checks.tuple_of(checks.text)("WandB's tags", tags) or None,
            "mode": checks.optional(checks.one_of(["online", "offline"]))("WandB's mode", mode),
            "dir": dir and checks.local_path("WandB's dir", dir).resolve(),
        }
        _import_wandb()

    @property
    def destination(self) -> str:
        names = "base_url", "entity", "project", "mode"
        parts = [self._options.get(name) or os.getenv(f"WANDB_{name.upper()}") for name in names]
        return ", ".join(part for part in parts if part and part != "online")

    def open(self, run: TrackedRun) -> None:
        wandb, options = _import_wandb(), {"name": run.name, "group": run.group} | self._options
        own = wandb.setup().settings
        self._is_online = (options["mode"] or own.mode) not in ("offline", "dryrun", "disabled")
        # `init` would ask for a key at the terminal, in mid-training, and `login` rewrites the user's settings.
        find_key = wandb.sdk.lib.wbauth.authenticate_session
        if self._is_online and not find_key(host=own.base_url, source="Traxel", prompt=False):
            raise RunError("W&B has no API key. Run `wandb login`, or set WANDB_API_KEY, or give mode='offline'.")
        settings = wandb.Settings(
            **_NOTHING_BUT_THE_RUN,
            init_timeout=self.timeout_seconds,
            finish_timeout=self.timeout_seconds,
            finish_timeout_raises=True,
            x_transaction_log_flush_interval=_FLUSH_SECONDS,
        )
        resume = "allow" if self._is_online else None
        try:
            self._run = wandb.init(id=run.id, resume=resume, reinit="create_new", settings=settings, **options)
        except wandb.Error:
            wandb.setup().ensure_service().inform_finish(run.id)  # Or else it takes the id to be in use for good.
            raise
        self._steps: dict[str, int] = json.loads(self._run.summary.get(_LAST_STEPS, "{}"))
        self._defined: set[str] = set()

    def last_steps(self) -> dict[str, int] | None:
        """W&B uploads in the background, so only the server knows what came through before a kill."""
        return self._steps if self._is_online else None

    def log_settings(self, settings: Mapping[str, Setting]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def log(self, points: Sequence[Point]) -> None:
        """W&B's own step can only rise, and there is one for the whole run. So each counter is a metric."""
        ordered = sorted(points, key=lambda point: (point.phase or "", point.step))
        for (phase, step), same_step in itertools.groupby(ordered, lambda point: (point.phase, point.step)):
            axis, row = f"{phase}_step" if phase else "step", list(same_step)
            if axis not in self._defined:
                self._run.define_metric(axis, hidden=True)
            for name in {point.name for point in row} - self._defined:
                self._run.define_metric(name, step_metric=axis, step_sync=False)
            self._defined |= {axis, *(point.name for point in row)}
            with tempfile.TemporaryDirectory() as folder:
                values = {point.name: _value(point, Path(folder, str(index))) for index, point in enumerate(row)}
                self._run.log(values | {axis: step, "_timestamp": row[0].wall_time})
            self._steps |= {point.name: step for point in row}
        self._run.summary[_LAST_STEPS] = json.dumps(self._steps)
        # W&B has no flush. Its own process answers once it has taken all the above, and then writes on a timer.
        _ = self._run.step
        time.sleep(3 * _FLUSH_SECONDS)

    def close(self, status: Status) -> None:
        self._run.finish(exit_code=_EXIT_CODES[status])


def _import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # It is also the switch of the telemetry.
    return import_extra("wandb", "wandb", "trainer.WandB")


def _value(point: Point, path: Path) -> Any:
    wandb = _import_wandb()
    if point.kind == "scalar":
        return point.value
    if point.kind == "text":
        return wandb.Html(f"<pre>{html.escape(point.value)}</pre>", data_is_not_path=True)
    if point.kind == "histogram":
        edges, counts = point.value["edges"] or [0.0], point.value["counts"]
        starts = list(range(0, len(counts), max(math.ceil(len(counts) / _MAX_BINS), 1)))
        merged = np.add.reduceat(counts, starts).tolist() if counts else []
        return wandb.Histogram(np_histogram=(merged, [*(edges[start] for start in starts), edges[-1]]))
    (file := path.with_suffix(f".{SUFFIXES[point.kind]}")).write_bytes(point.value)
    if point.kind == "video":
        return wandb.Video(str(file), format="gif")
    return wandb.Image(str(file)) if point.kind == "image" else wandb.Audio(str(file))
