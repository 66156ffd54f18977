"""MLflow as a tracker."""

import contextlib
import json
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from traxel.errors import UsageError, import_extra
from traxel.secrets import redact
from traxel.settings import checks
from traxel.settings.documentation import documented
from traxel.trainer.trackers.tracker import SUFFIXES, Point, Setting, Status, TrackedRun, Tracker

_ID_TAG = "traxel.run_id"
_CHANGED_TAG = "traxel.changed."
_LAST_STEP_TAG = "traxel.last_step."
_MAX_VALUE_LENGTH = 6000
_SQLITE = "sqlite:///"

_connecting = threading.Lock()  # Alembic, which makes a new database's tables, keeps its state in globals.


@documented()
class MLflow(Tracker):
    """Logs to MLflow: settings as parameters, numbers as metrics and media as artifacts. It needs the `mlflow` extra.

    Args:
      tracking_uri: A server or a database. None means `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`.
      experiment_name: The experiment, which is made if need be. None means `MLFLOW_EXPERIMENT_NAME`, or else 'Default'.
      run_name: The tracked run's name. None means that of the run's folder.
      tags: Tags for the tracked run.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
        timeout_seconds: float = 30.0,
    ) -> None:
        super().__init__(timeout_seconds)
        text = checks.optional(checks.text)
        self._run_name = text("run_name", run_name)
        self._experiment = text("experiment_name", experiment_name) or os.getenv("MLFLOW_EXPERIMENT_NAME") or "Default"
        if not isinstance(tags, Mapping | None):
            raise UsageError(f"MLflow's tags must be a dict, such as {{'team': 'rl'}}, but is {redact(tags)!r}.")
        self._tags = {str(name): str(value) for name, value in (tags or {}).items()}
        uri = text("tracking_uri", tracking_uri)
        mlflow = _import_mlflow()
        self._uri: str = uri or mlflow.get_tracking_uri()
        if self._uri.startswith(_SQLITE):  # The working directory may change.
            self._uri = _SQLITE + str(Path(self._uri.removeprefix(_SQLITE)).absolute())

    @property
    def destination(self) -> str:
        return f"{self._uri}, {self._experiment}"

    def open(self, run: TrackedRun) -> None:
        self._client = client = _connect(self._uri)
        experiment = _experiment_id(client, self._experiment)
        # MLflow chooses a run's id itself, so ours is a tag, which the run has from the moment that it exists.
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'", order_by=["start_time"])
        tags = {_ID_TAG: run.id} | ({"traxel.group": run.group} if run.group else {})
        self._id = (found[0] if found else client.create_run(experiment, None, tags, run.name)).info.run_id
        client.update_run(self._id, "RUNNING", self._run_name)
        self._log_batch(tags=self._tags)

    def last_steps(self) -> dict[str, int]:
        data = self._client.get_run(self._id).data
        tags = {name: step for name, step in data.tags.items() if name.startswith(_LAST_STEP_TAG)}
        of_media = {name.removeprefix(_LAST_STEP_TAG): int(step) for name, step in tags.items()}
        return of_media | {metric.key: metric.step for metric in data.to_proto().metrics}

    def log_settings(self, settings: Mapping[str, Setting]) -> None:
        """A parameter can never change, so a tag holds the present value for as long as that differs."""
        data = self._client.get_run(self._id).data
        values = {name: str(value)[:_MAX_VALUE_LENGTH] for name, value in settings.items()}
        changed = {_CHANGED_TAG + name: text for name, text in values.items() if data.params.get(name, text) != text}
        self._log_batch(params={name: text for name, text in values.items() if name not in data.params}, tags=changed)
        for name in data.tags:
            if name.startswith(_CHANGED_TAG) and name not in changed:
                self._client.delete_tag(self._id, name)

    def log(self, points: Sequence[Point]) -> None:
        """An artifact that is sent again replaces itself."""
        media = [point for point in points if point.kind != "scalar"]
        for point in media:
            with tempfile.TemporaryDirectory() as folder:
                self._client.log_artifact(self._id, str(_write_file(point, Path(folder))), point.name)
        self._log_batch(
            [point for point in points if point.kind == "scalar"],
            tags={_LAST_STEP_TAG + point.name: str(point.step) for point in media},
        )

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._id, status.upper())

    def _log_batch(
        self,
        scalars: Sequence[Point] = (),
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        entities = _import_mlflow().entities
        self._client.log_batch(
            self._id,
            [entities.Metric(point.name, point.value, int(1000 * point.wall_time), point.step) for point in scalars],
            [entities.Param(*each) for each in (params or {}).items()],
            [entities.RunTag(*each) for each in (tags or {}).items()],
            synchronous=True,
        )


def _import_mlflow() -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # It would print the URL's password.
    return import_extra("mlflow", "mlflow", "trainer.MLflow")


def _connect(uri: str) -> Any:
    """A kill while MLflow makes a new SQLite file's tables would leave it unusable, so that is done beside it."""
    mlflow, database = _import_mlflow(), Path(uri.removeprefix(_SQLITE))
    if uri.startswith(_SQLITE) and "?" not in uri:
        with _connecting:
            if not database.exists():
                database.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(
                    ".partial", ".", database.parent, ignore_cleanup_errors=True
                ) as folder:
                    mlflow.MlflowClient(f"{_SQLITE}{folder}/new.db")
                    with contextlib.suppress(OSError):  # Another process was quicker, or there are no links here.
                        database.hardlink_to(f"{folder}/new.db")
    return mlflow.MlflowClient(uri)


def _experiment_id(client: Any, name: str) -> str:
    if client.get_experiment_by_name(name) is None:
        try:
            return client.create_experiment(name)
        except Exception:
            if client.get_experiment_by_name(name) is None:  # Or else another run has just made it.
                raise
    return client.get_experiment_by_name(name).experiment_id


def _write_file(point: Point, folder: Path) -> Path:
    if point.kind in SUFFIXES:
        suffix, data = SUFFIXES[point.kind], point.value
    else:
        suffix, data = (
            ("txt", point.value.encode()) if point.kind == "text" else ("json", json.dumps(point.value).encode())
        )
    (path := folder / f"{point.step}.{suffix}").write_bytes(data)
    return path
