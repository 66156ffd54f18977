"""Any sequence of things that happen to a run's folder, as a Hypothesis state machine over a real DQN.

It judges the folder by the manual's description of the files, with none of Traxel's own reading code.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import logging
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from hypothesis import stateful
from hypothesis import strategies as st

from tests.support.runs import files_of, small_dqn
from traxel import UsageError
from traxel.trainer import Monitor
from traxel.trainer.storage.backends import LocalStorage

EPOCH = 16
GAMMAS = (0.99, 0.5)
N_KEPT = 2
PERMANENT = (32, 96)
SETTINGS = {
    "min_replay_size": 8,
    "replay_capacity": 60,
    "n_eval_episodes": 1,
    "eval_every_n": 1,
    "max_timestep_eval": 30,
    "eval_temperatures": (0.0, 1.0),
    "checkpoint_highest": "raw_reward_mean/temperature_1.0",
    "save_every_n": 1,
    "save_every_seconds": None,
    "n_checkpoints_to_keep": N_KEPT,
    "checkpoints_at": PERMANENT,
    "snapshot_every_steps": 48,
}
KINDS_OF_FILE = ("model.pkl", "checkpoints/*/model.pkl", "checkpoints/*/*-*.pkl", "segments/*", "**/*")


class Stored(NamedTuple):
    """A `model.pkl` that is whole."""

    step: int
    weights: str
    can_resume: bool
    has_all_segments: bool
    score: float | None


def digest(tree):
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))).hexdigest()


def whole_content(path):
    data = path.read_bytes() if path.is_file() else b""
    body, marker, checksum = data[:-47], data[-47:-32], data[-32:]
    return pickle.loads(body) if (marker, checksum) == (b"\nTRAXEL-SHA256:", hashlib.sha256(body).digest()) else None


def inventory(folder):
    is_whole = functools.cache(lambda path: whole_content(path) is not None)
    found = {}
    for path in folder.rglob("model.pkl"):
        if (record := whole_content(path)) is None:
            continue
        side_files, segments = record["side_files"].values(), itertools.chain(*record.get("logs", {}).values())
        best = record.get("best") or record.get("best_checkpoints", {}).get("highest", {})
        found[str(path.parent.relative_to(folder))] = Stored(
            record["step"],
            digest(record["weights"]),
            not record.get("is_snapshot") and all(is_whole(path.parent / file["name"]) for file in side_files),
            all(is_whole((path.parent / segment["name"]).resolve()) for segment in segments),
            best.get("value"),
        )
    return found


def is_outdated(place, old, now):
    """Whether the settings let these weights go."""
    name = place.removeprefix("checkpoints/")
    if name in ("best", "highest"):
        return place in now and now[place].score > old.score
    if place == "." or name.isdecimal():
        n_later = len({new.step for at, new in now.items() if at.startswith("checkpoints/") and new.step > old.step})
        is_the_latest_alone = place == "." and n_later > 0
        return old.step == 0 or is_the_latest_alone or (n_later >= N_KEPT and old.step not in PERMANENT)
    return False


class Progress(Monitor):
    def __init__(self):
        self.states = {}

    def on_progress(self, trainer):
        self.states[trainer.step] = digest(trainer.state.learner)


PROGRESS = Progress()


@functools.cache
def trainer_with(gamma):
    """One trainer serves every sequence, since `reset` compiles nothing."""
    return small_dqn(gamma=gamma, monitor=PROGRESS, **SETTINGS)


@functools.cache
def undisturbed(gammas):
    """The end of a run that has these discounts in its epochs, and stops only where they change."""
    with tempfile.TemporaryDirectory() as folder:
        for gamma, epochs in itertools.groupby(gammas):
            trainer = trainer_with(gamma)
            trainer.reset(folder)
            trainer.run(EPOCH * len(list(epochs)))
            end = digest(trainer.state), digest(trainer.history.to_dict())
            trainer.reset(None)
    return end


class Messages(logging.Handler):
    text = ""

    def emit(self, record):
        self.text += record.getMessage()


@contextlib.contextmanager
def small_files_and_messages():
    """So that a tiny run has side files and segments of history. No power cut is tried, so nothing is synced."""
    messages, logger = Messages(), logging.getLogger("traxel")
    with (
        mock.patch("traxel.trainer.checkpoints.writing.SIDE_FILE_BYTES", 200),
        mock.patch("traxel.trainer.checkpoints.history_log.MOST_POINTS_IN_A_RECORD", 40),
        mock.patch("os.fsync", int),
        mock.patch.object(logger, "handlers", [messages]),
        mock.patch.object(logger, "propagate", False),
    ):
        yield messages


@contextlib.contextmanager
def killed_before(n_operations, folder, counts):
    """Leaves the folder as it was just before that write or deletion, which is all that a SIGKILL there would."""
    image, counter = folder.with_name("image"), itertools.count()

    def watched(operation):
        def copy_first(storage, *arguments):
            if storage.root.is_relative_to(folder) and next(counter) == n_operations:
                with contextlib.suppress(shutil.Error):  # The other thread may rename an event file meanwhile.
                    shutil.copytree(folder, image)
            operation(storage, *arguments)

        return copy_first

    with mock.patch.multiple(LocalStorage, write=watched(LocalStorage.write), delete=watched(LocalStorage.delete)):
        yield
    if image.exists():
        counts["kills"] += 1
        shutil.rmtree(folder)
        image.rename(folder)


class FolderMachine(stateful.RuleBasedStateMachine):
    """`timeline` has, for each step, the state and the discounts that led there; None once a resume was inexact."""

    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.root = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory())).resolve()
        self.messages = self.cleanup.enter_context(small_files_and_messages())
        self.names = (self.root / f"run{n}" for n in itertools.count())
        self.folder, self.gamma, self.timeline = next(self.names), GAMMAS[0], {}
        self.counts = collections.Counter()

    def teardown(self):
        self.cleanup.close()

    @stateful.initialize(n_epochs=st.integers(1, 7), kill=st.none() | st.integers(0, 50))
    def start(self, n_epochs, kill):
        self.resume(n_epochs, kill)

    @stateful.rule(n_epochs=st.integers(0, 3))
    def train(self, n_epochs):
        self.resume(n_epochs)

    @stateful.rule(n_epochs=st.integers(1, 2), kill=st.integers(0, 25))
    def train_and_be_killed(self, n_epochs, kill):
        self.resume(n_epochs, kill)

    @stateful.rule(
        kind=st.sampled_from(KINDS_OF_FILE), index=st.integers(-3, 30), how=st.sampled_from(["flip", "cut", "delete"])
    )
    def damage(self, kind, index, how):
        if files := sorted(path for path in self.folder.glob(kind) if path.is_file() and path.stat().st_size):
            path = files[index % len(files)]
            self.counts["files damaged or deleted"] += 1
            data = bytearray(path.read_bytes())
            data[len(data) // 2] ^= 1 << index % 8
            path.unlink() if how == "delete" else path.write_bytes(data if how == "flip" else data[: len(data) // 3])

    @stateful.rule(n_lost=st.integers(1, 3))
    def lose_the_latest_side_files(self, n_lost):
        numbered = sorted(self.folder.glob("checkpoints/[0-9]*"), key=lambda path: int(path.name))
        for folder in numbered[-n_lost:]:
            for path in folder.glob("slots-*"):
                path.unlink()
                self.counts["files damaged or deleted"] += 1

    @stateful.rule()
    def move(self):
        self.folder = self.folder.rename(next(self.names))
        self.counts["moves"] += 1

    @stateful.rule()
    def change_a_setting(self):
        self.gamma = GAMMAS[1 - GAMMAS.index(self.gamma)]

    @stateful.rule(index=st.integers(0, 5), kill=st.none() | st.integers(0, 12))
    def branch(self, index, kill):
        sources = sorted(at for at, kept in inventory(self.folder).items() if kept.can_resume and kept.step)
        if sources := [at for at in sources if not at.startswith("set_aside")]:
            parent, before = self.folder, files_of(self.folder)
            self.folder = next(self.names)
            self.folder.mkdir()
            origin = parent / sources[index % len(sources)] / "model.pkl"
            self.resume(1, kill, origin)
            self.counts["branches"] += 1
            assert files_of(parent) == before

    def resume(self, n_epochs, kill=None, origin=None):
        self.folder.mkdir(exist_ok=True)
        before, files = inventory(self.folder), files_of(self.folder)
        starts = [kept.step for at, kept in before.items() if kept.can_resume and not at.startswith("set_aside")]
        trainer, self.messages.text, PROGRESS.states = trainer_with(self.gamma), "", {}
        try:
            with killed_before(kill, self.folder, self.counts):
                try:
                    trainer._open(self.folder, None, origin)  # As the constructor does, which would compile again.
                    first_step, first_state = trainer.step, digest(trainer.state.learner)
                    trainer.run(EPOCH * n_epochs)
                    end = digest(trainer.state), digest(trainer.history.to_dict())
                finally:
                    trainer.reset(None)
        except UsageError as error:
            if origin or (starts and not (n_epochs == 0 and "is finished" in str(error))):
                raise
            assert files_of(self.folder) | {".lock": b""} == files | {".lock": b""}
            self.counts["starts refused, with nothing changed"] += 1
            return
        assert first_step == (whole_content(origin)["step"] if origin else max(starts, default=0))
        self.follow(first_step, first_state, end)
        self.check_nothing_whole_is_gone(before, inventory(self.folder))

    def follow(self, first_step, first_state, end):
        state, gammas = self.timeline.get(first_step, (None, None)) if first_step else (first_state, ())
        assert first_state == state
        if "inexact" in self.messages.text:
            gammas, self.timeline[first_step] = None, (state, None)
        for step, state in dict(PROGRESS.states).items():
            gammas = None if gammas is None else (*gammas, self.gamma)
            self.timeline[step] = state, gammas
        if gammas:
            assert end == undisturbed(gammas)
        self.counts[
            "starts that ended exact" if gammas is not None else "starts after a resume that said it was inexact"
        ] += 1

    def check_nothing_whole_is_gone(self, before, now):
        weights = {(kept.step, kept.weights) for kept in now.values()}
        self.counts["weights set aside"] += sum(at.startswith("set_aside") for at in now.keys() - before.keys())
        for place, old in before.items():
            assert (old.step, old.weights) in weights or is_outdated(place, old, now), (place, old, now)
            if (new := now.get(place)) and (new.step, new.weights) == (old.step, old.weights):
                assert (new.can_resume >= old.can_resume, new.has_all_segments >= old.has_all_segments) == (True, True)
