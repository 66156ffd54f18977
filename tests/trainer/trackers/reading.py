"""Reads back what each stock tracker holds, as `Tracked` records."""

import collections
import dataclasses
import json
import struct
from pathlib import Path

from tests.support import events
from traxel import trainer

_BLOCK_BYTES = 32768


@dataclasses.dataclass
class Tracked:
    """`curves` has (step, number) pairs by name, and `media` (step, bytes) pairs, with any repeats."""

    settings: dict = dataclasses.field(default_factory=dict)
    curves: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    media: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))


def in_tensorboard(run):
    """Every scalar as TensorBoard's own reader finds it, under the name that trackers get."""
    folders = {path.parent.relative_to(run).as_posix() for path in Path(run).rglob("events.out.*")}
    return {
        tag if tag.startswith(f"{folder}/") else f"{folder}/{tag}": points
        for folder in folders - {"."}
        for tag, points in events.scalars(Path(run, folder)).items()
        if not tag.startswith("with_spread/")
    }


def read_lines(folder):
    tracked = Tracked()
    for row in map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()):
        if row["kind"] == "settings":
            tracked.settings = {name: str(value) for name, value in row["value"].items()}
        elif row["kind"] == "scalar":
            tracked.curves[row["name"]].append((row["step"], float(row["value"])))
        else:
            is_file = row["kind"] not in ("text", "histogram")
            data = Path(folder, row["value"]).read_bytes() if is_file else json.dumps(row["value"]).encode()
            tracked.media[row["name"]].append((row["step"], data))
    return tracked


class InJSONLines:
    def __init__(self, place):
        self.place = place

    def tracker(self):
        return trainer.JSONLines(self.place)

    def runs(self):
        return [read_lines(folder) for folder in self.place.iterdir()]


class InMLflow:
    def __init__(self, uri, experiment):
        self.uri, self.experiment = uri, experiment

    def tracker(self, **options):
        return trainer.MLflow(self.uri, self.experiment, **options)

    def stored(self):
        client = self._client()
        experiment = client.get_experiment_by_name(self.experiment)
        return client.search_runs([experiment.experiment_id]) if experiment else []

    def runs(self):
        return list(map(self._read, self.stored()))

    def _client(self):
        import mlflow

        return mlflow.MlflowClient(self.uri)

    def _read(self, run):
        changed = {name.removeprefix("traxel.changed."): x for name, x in run.data.tags.items() if "changed" in name}
        tracked, artifacts = Tracked(run.data.params | changed), Path(run.info.artifact_uri.removeprefix("file://"))
        for name in run.data.metrics:
            history = self._client().get_metric_history(run.info.run_id, name)
            tracked.curves[name] = sorted((point.step, point.value) for point in history)
        for path in sorted(filter(Path.is_file, artifacts.rglob("*")), key=lambda path: int(path.stem)):
            tracked.media[path.parent.relative_to(artifacts).as_posix()].append((int(path.stem), path.read_bytes()))
        return tracked


class InWandB:
    """Offline, each start leaves a folder. Those that share an id are one run."""

    def __init__(self, place):
        self.place = place

    def tracker(self):
        return trainer.WandB(project="p", mode="offline", dir=self.place)

    def runs(self):
        runs = collections.defaultdict(Tracked)
        for path in sorted(self.place.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
            axes, tracked = {}, runs[path.stem]
            for record in wandb_records(path):
                axes[record.metric.name] = record.metric.step_metric
                tracked.settings |= {item.key: str(json.loads(item.value_json)) for item in record.config.update}
                row = collections.defaultdict(dict)
                for item in record.history.item:
                    name, *inside = item.nested_key or [item.key]
                    row[name]["/".join(inside)] = json.loads(item.value_json)
                for name, value in row.items():
                    if axes.get(name) and "" in value:
                        tracked.curves[name].append((row[axes[name]][""], value[""]))
                    elif axes.get(name):
                        file = path.parent / "files" / value.get("path", "")
                        data = file.read_bytes() if file.is_file() else json.dumps(value).encode()
                        tracked.media[name].append((row[axes[name]][""], data))
        return list(runs.values())


def wandb_records(path):
    """The file is a LevelDB log after a header of 7 bytes. A record is split where it crosses the end of a block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, pieces = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        pieces, offset = pieces + data[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        if (left := -offset % _BLOCK_BYTES) < 7:
            offset += left
