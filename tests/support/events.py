"""Reads event files back with TensorBoard's own reader and server."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams import metadata

# With this module TensorBoard does as it does for users, who have no TensorFlow. Importing that takes seconds.
WITHOUT_TENSORFLOW = "tensorboard.compat.notf"
SERVER = f"import sys; sys.modules[{WITHOUT_TENSORFLOW!r}] = sys; from tensorboard.main import run_main; run_main()"
sys.modules[WITHOUT_TENSORFLOW] = sys


def read(folder):
    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def scalars(folder):
    events = read(folder)
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def curves(run):
    """Every scalar of a run that does not depend on the clock."""
    return {
        (str(folder.relative_to(run)), tag): points
        for folder in sorted({path.parent for path in Path(run).rglob("events.out.*")})
        for tag, points in scalars(folder).items()
        if not re.search("timing/|per.second", tag)
    }


def texts(folder, tag):
    return [event.tensor_proto.string_val[0].decode() for event in read(folder).Tensors(tag)]


def descriptions(folder):
    """Of every tag that has cards of its own. TensorBoard takes that of a tag's first summary."""
    found = {}
    for path in sorted(Path(folder).glob("*tfevents*")):
        for value in (value for event in LegacyEventFileLoader(str(path)).Load() for value in event.summary.value):
            if value.metadata.plugin_data.plugin_name not in ("hparams", "custom_scalars"):
                found.setdefault(value.tag, value.metadata.summary_description)
    return found


def hparams(folder):
    """The columns that the HParams tab shows."""
    content = read(folder).SummaryMetadata(metadata.SESSION_START_INFO_TAG).plugin_data.content
    stored = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in stored.items()}


def stored(folder, pattern="*tfevents*"):
    """The (tag, step, value) of every summary in the files, whatever a later start says of it."""
    return [
        (value.tag, event.step, value.simple_value)
        for path in sorted(Path(folder).glob(pattern))
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
    ]


def wait_for(probe, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def tensorboard(logdir, load_fast, *flags):
    """Starts a real server on loopback, and yields a function that asks it for JSON, and has its `address`."""
    command = [sys.executable, "-c", SERVER, f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", *flags]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.NamedTemporaryFile("w+") as log:
        server = subprocess.Popen([*command, f"--load_fast={str(load_fast).lower()}"], stdout=log, stderr=log)
        try:
            address = wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", Path(log.name).read_text()))[0]

            def ask(route, **query):
                with opener.open(f"{address}/data/{route}?{urllib.parse.urlencode(query)}", timeout=30) as reply:
                    return json.load(reply)

            ask.address = address
            yield ask
        finally:
            server.terminate()
            server.wait()
