"""Checkpoints on disk: their format, what is kept, and what damage and failed writes lead to."""

import errno
import hashlib
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hypothesis import given
from hypothesis import strategies as st

import traxel
from tests.support import events
from tests.support.runs import (
    assert_identical,
    assert_same_run,
    files_of,
    python_environment,
    record_of,
    run_python,
    small_loop,
)
from traxel import RunError, UsageError
from traxel.models import MLP
from traxel.trainer.checkpoints.format import encoding
from traxel.trainer.storage.backends import LocalStorage

SAMPLE = b"".join(encoding.encode({"step": 3, "weights": {"w": np.arange(4, dtype=np.float32)}}))
WIDE = MLP((512, 256, 3))  # Adam's slots for it are large enough for a side file.


def kept(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoints/*/") if path.name != "best")


def signed(content):
    body = pickle.dumps(content, protocol=4)
    return body + b"\nTRAXEL-SHA256:" + hashlib.sha256(body).digest()


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def run(tmp_path):
    """A run with checkpoints at steps 10 and 20, each with a side file."""
    with small_loop(tmp_path / "run", model=WIDE, eval_frequency=10, save_every_n=1) as loop:
        loop.run(20)
    return tmp_path / "run"


@pytest.mark.smoke
def test_model_pkl_opens_with_numpy_alone_and_bfloat16_comes_back(tmp_path):
    with small_loop(tmp_path, model=linen.Dense(3, param_dtype=jnp.bfloat16)) as loop:
        loop.run(2)
        trained = loop.state
        loop.reset(tmp_path)
        assert_identical(loop.state, trained)
        assert loop.state.weights["kernel"].dtype == jnp.bfloat16
    code = """
import pickle, sys
sys.modules.update(dict.fromkeys(["traxel", "jax", "ml_dtypes", "flax", "optax"]))
with open(sys.argv[1], "rb") as file:
    run = pickle.load(file)
print(run["format_version"], run["step"], run["settings"]["batch_size"], end=" ")
print(run["weights"]["kernel"].dtype, run["dtypes"]["weights/kernel"])
"""
    assert run_python(code, tmp_path / "model.pkl") == "1 2 8 uint16 bfloat16"


@given(st.integers(0, 8 * len(SAMPLE) - 1), st.booleans())
def test_any_flipped_bit_or_cut_is_seen_as_damage(bit, should_cut):
    data = bytearray(SAMPLE)
    data[bit // 8] ^= 1 << bit % 8
    with pytest.raises(encoding.DamagedFileError):
        encoding.decode(SAMPLE[: bit // 8] if should_cut else bytes(data), "model.pkl")


@pytest.mark.parametrize("damage", [cut_short, Path.unlink])
@pytest.mark.parametrize(
    ("names", "step"),
    [(["model.pkl"], 20), (["model.pkl", "checkpoints/20/model.pkl"], 10), (["checkpoints/20/slots-*"], 10)],
)
def test_damage_falls_back_and_the_run_ends_the_same(run, tmp_path, caplog, damage, names, step):
    shutil.copytree(run, tmp_path / "whole")
    paths = [next(run.glob(name)) for name in names]
    for path in paths:
        damage(path)
    with small_loop(run, model=WIDE, eval_frequency=10, save_every_n=1) as loop:
        assert loop.step == step
        loop.run_until(20)
    assert str(paths[0]) in caplog.text
    assert_same_run(run, tmp_path / "whole")
    assert_same_run(run / "checkpoints" / "20", tmp_path / "whole")
    assert events.curves(run) == events.curves(tmp_path / "whole")


@pytest.mark.parametrize("damage", [cut_short, Path.unlink])
def test_with_no_whole_checkpoint_nothing_is_overwritten(run, damage):
    for path in run.rglob("model.pkl"):
        damage(path)
    before = files_of(run)
    with pytest.raises(UsageError, match=r"(?s)No checkpoint .* is whole.*model\.pkl is (damaged|missing)"):
        small_loop(run, model=WIDE)
    assert files_of(run) == before


def test_the_best_checkpoint_is_the_last_resort(tmp_path):
    with small_loop(tmp_path, checkpoint_lowest="loss", n_checkpoints_to_keep=1) as loop:
        loop.run(5)
        cut_short(tmp_path / "model.pkl")
        shutil.rmtree(tmp_path / "checkpoints" / "5")
        loop.reset(tmp_path)
        assert loop.step == 5


def test_going_back_by_hand_destroys_nothing(run, messages):
    shutil.copytree(run / "checkpoints" / "10", run, dirs_exist_ok=True)
    with small_loop(run, model=WIDE) as loop:
        assert (loop.step, "use resume_from" in messages.text) == (20, True)
    with pytest.raises(UsageError, match="is a kept checkpoint"):
        small_loop(run / "checkpoints" / "10", model=WIDE)


def test_only_own_files_are_deleted_and_only_whole_saves_count(run):
    for name in ("7/notes.txt", "10/notes.txt", "23/.model.pkl.partial"):
        (run / "checkpoints" / name).parent.mkdir(exist_ok=True)
        (run / "checkpoints" / name).touch()
    with small_loop(run, model=WIDE, n_checkpoints_to_keep=2) as loop:
        loop.run(5)
    assert kept(run) == ["10", "20", "25", "7"]
    assert list(files_of(run / "checkpoints" / "10")) == list(files_of(run / "checkpoints" / "7")) == ["notes.txt"]


def test_a_past_step_can_be_made_permanent_if_it_is_there(run):
    with pytest.raises(UsageError, match=r"names step 3, which is past.*one of \[10, 20\]"):
        small_loop(run, model=WIDE, checkpoints_at=[3, 10])
    with small_loop(run, model=WIDE, n_checkpoints_to_keep=1, checkpoints_at=[10]) as loop:
        loop.run(5)
    assert kept(run) == ["10", "25"]


def test_inference_needs_no_side_file(run):
    expected = traxel.load_model(run)(np.ones((1, 4)))
    shutil.rmtree(run / "checkpoints")
    np.testing.assert_array_equal(traxel.load_model(run / "model.pkl")(np.ones((1, 4))), expected)


@pytest.mark.parametrize(
    ("make_file", "message"),
    [
        (lambda ours, trap: pickle.dumps({"step": 1, "weights": trap}), "model.pkl is not a Traxel checkpoint"),
        (lambda ours, trap: signed(ours | {"weights": trap}), r"refers to \w+.mkdir"),
        (lambda ours, trap: signed(ours | {"weights": np.array([{}])}), "an array of type object"),
        (lambda ours, trap: signed(ours | {"format_version": 99, "new": trap}), "format_version 99.*Upgrade"),
        (lambda ours, trap: pickle.dumps(ours | {"format_version": 99}), "format_version 99.*Upgrade"),
    ],
)
def test_foreign_and_newer_files_are_refused_and_no_code_runs(run, tmp_path, make_file, message):
    (run / "model.pkl").write_bytes(make_file(record_of(run), RunsCode(str(tmp_path / "ran"))))
    before = files_of(run)
    with pytest.raises(UsageError, match=message):
        small_loop(run, model=WIDE)
    assert (files_of(run), (tmp_path / "ran").exists()) == (before, False)


@pytest.mark.parametrize("n_whole_writes", range(3))
def test_a_failure_at_any_write_leaves_the_last_checkpoint_whole(run, monkeypatch, n_whole_writes):
    before, replace, outcomes = (run / "model.pkl").read_bytes(), Path.replace, iter([True] * n_whole_writes)

    def replace_until_full(path, target):
        if target.suffix == ".pkl" and not next(outcomes, False):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    with small_loop(run, model=WIDE) as loop:
        monkeypatch.setattr(Path, "replace", replace_until_full)
        with pytest.raises(RunError, match=r"Could not save step 25 .*No space left on device"):
            loop.run(5)
        monkeypatch.undo()
        assert ((run / "model.pkl").read_bytes(), list(run.rglob("*.partial"))) == (before, [])
        loop.save()  # Once there is room, what was trained is not lost either.
    assert record_of(run)["step"] == 25


@pytest.mark.parametrize(("limit", "what"), [(100_000, "save step 30"), (200, "write summaries")])
def test_a_real_write_limit_is_reported(run, limit, what):
    code = """
import resource, sys, jax
from tests.trainer.test_checkpoints import WIDE, small_loop
from traxel import RunError
jax.config.update("jax_enable_compilation_cache", False)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
try:
    small_loop(sys.argv[1], model=WIDE, eval_frequency=10).run(10)
except RunError as error:
    print(error)
"""
    printed = run_python(code, run, limit)
    assert (f"Could not {what}" in printed, "File too large" in printed) == (True, True)
    with small_loop(run, model=WIDE) as loop:
        assert loop.step == 20


def test_each_file_is_on_disk_before_it_gets_its_name(tmp_path, monkeypatch):
    calls, sync, replace = [], os.fsync, Path.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append(os.fstat(descriptor).st_ino) or sync(descriptor))
    monkeypatch.setattr(Path, "replace", lambda path, target: calls.append("rename") or replace(path, target))
    LocalStorage(tmp_path).write("file", b"content")
    assert calls == [(tmp_path / "file").stat().st_ino, "rename", tmp_path.stat().st_ino]


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    write, has_gone_on, waits = LocalStorage.write, threading.Event(), []

    class Watch(traxel.trainer.Monitor):
        def on_progress(self, trainer):
            if trainer.step == 9:
                has_gone_on.set()

    with small_loop(tmp_path / "slow", monitor=Watch()) as loop:
        monkeypatch.setattr(LocalStorage, "write", lambda *args: waits.append(has_gone_on.wait(30)) or write(*args))
        loop.run(10)
    with small_loop(tmp_path / "short") as loop:
        loop.run(5)
    assert set(waits) == {True}
    assert_same_run(tmp_path / "slow" / "checkpoints" / "5", tmp_path / "short")


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [5, 23]),
        ({"save_every_n": 2, "n_checkpoints_to_keep": 9}, [5, 10, 20, 23]),
        ({"save_every_steps": 7}, [14, 21, 23]),
        ({"save_every_n": 1, "n_checkpoints_to_keep": 1, "checkpoints_at": [3, 15]}, [3, 15, 23]),
    ],
)
def test_what_is_saved_and_kept(tmp_path, settings, steps):
    with small_loop(tmp_path, save_every_seconds=None, **settings) as loop:
        loop.run(23)
    assert kept(tmp_path) == sorted(map(str, steps))


def test_saving_by_the_clock_changes_nothing_but_where_checkpoints_fall(tmp_path):
    for name, period in [("often", 1e-9), ("never", None)]:
        with small_loop(tmp_path / name, save_every_seconds=period, n_checkpoints_to_keep=99) as loop:
            loop.run(23)
    assert "1" in kept(tmp_path / "often")
    assert_same_run(tmp_path / "often", tmp_path / "never")


def test_the_best_and_permanent_checkpoints_outlast_a_resume(tmp_path):
    # The rate is so high that the loss goes up and down.
    settings = {"checkpoint_lowest": "loss", "checkpoint_highest": "metrics/loss", "n_checkpoints_to_keep": 1}
    for permanent in ([2], []):
        with small_loop(tmp_path, task={"learning_rate": 0.7}, checkpoints_at=permanent, **settings) as loop:
            loop.run(40)
    losses = dict(loop.history.get("eval", "metrics/loss"))
    best = {label: record_of(tmp_path / "checkpoints" / label)["step"] for label in ("lowest", "highest")}
    assert best == {"lowest": min(losses, key=losses.get), "highest": max(losses, key=losses.get)}
    assert min(best.values()) <= 40
    assert kept(tmp_path) == ["2", "80", "highest", "lowest"]
    with pytest.raises(UsageError, match=r"checkpoint_highest is 'acuracy'.* Did you mean 'accuracy'"):
        small_loop(checkpoint_highest="acuracy")


def test_a_second_process_is_refused_and_a_dead_one_does_not_block(tmp_path):
    code = """
import os, sys, time
from tests.support.runs import small_loop
loop = small_loop(sys.argv[1])
open(f"{sys.argv[1]}/.lock").close()  # As a backup would. It must not release the lock.
if not os.fork():
    sys.stdin.read()  # The child outlives the trainer, and must not keep the lock.
    os._exit(0)
print(flush=True)
time.sleep(600)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], env=python_environment(), **pipes) as other:
        try:
            assert other.stdout.readline()
            with pytest.raises(UsageError, match="Another process is training"):
                small_loop(tmp_path)
        finally:
            other.kill()
            other.wait()
        with small_loop(tmp_path), pytest.raises(UsageError, match="Another trainer has"):
            small_loop(tmp_path)


def test_a_forgotten_trainer_frees_its_folder(tmp_path):
    small_loop(tmp_path).run(3)
    with small_loop(tmp_path) as loop:
        assert loop.step == 3
