import contextlib
import json
import os
import shutil
import subprocess
import sys
import urllib.request
import uuid

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import traxel
from tests.support import events, real_folders
from tests.support.runs import (
    assert_identical,
    assert_same_run,
    blobs,
    free_port,
    python_environment,
    small_dqn,
    small_loop,
)
from traxel import RunError, UsageError


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr("traxel.trainer.storage.lease.LEASE_SECONDS", 0.6)
    return f"memory://{uuid.uuid4().hex}/run"


def test_a_run_at_a_url_equals_a_local_one(url, tmp_path):
    with small_dqn(output_dir=url, n_checkpoints_to_keep=1) as trainer:
        trainer.run(32)
        trainer.reset(url)
        trainer.run(32)
        trainer.reset(tmp_path / "local")
        trainer.run(64)
        trainer.reset(None, init_checkpoint=url)
        assert_identical(
            trainer.state.weights["policy_head"]["bias"], traxel.load_policy(url).weights["policy_head/bias"]
        )
    assert_same_run(url, tmp_path / "local")
    fsspec.filesystem("memory").get(url, str(tmp_path / "copy"), recursive=True)
    assert events.curves(tmp_path / "copy") == events.curves(tmp_path / "local")
    assert [path.name for path in tmp_path.glob("copy/checkpoints/[0-9]*")] == ["64"]
    assert traxel.inspect_run(url)["step"] == traxel.load_history(url).latest("timing", "timing/epoch")[0] == 64


def test_the_lease_keeps_others_out_until_it_runs_out(url):
    with small_loop(url), pytest.raises(UsageError, match="Another process is training"):
        small_loop(url)
    stranger = json.dumps({"id": "other", "machine": "elsewhere", "pid": 1}).encode()
    fsspec.filesystem("memory").pipe_file(f"{url}/.lock", stranger)
    with small_loop(url) as loop:
        loop.run(1)
        loop._run._storage._lease._holder["id"] = "replaced"  # As if it had slept through a takeover.
        with pytest.raises(RunError, match="taken over"):
            loop.run(1)
    assert traxel.load_model(url).training_step == 1


def test_passing_errors_are_retried(url, monkeypatch):
    write, failed = MemoryFileSystem.pipe_file, set()

    def fail_once(self, path, *arguments, **options):
        if path.endswith("model.pkl") and path not in failed:
            failed.add(path)
            raise ConnectionResetError
        return write(self, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", fail_once)
    with small_loop(url) as loop:
        loop.run(1)
        np.testing.assert_allclose(traxel.load_model(url)(blobs(2)[0]), loop.predict(blobs(2)[0]), atol=1e-6)
    assert len(failed) == 4


@pytest.mark.filterwarnings("ignore:UPath 'realfolders'")
@pytest.mark.parametrize("prefix", ["file://localhost", "file:", "file://", "local://", real_folders.SCHEME])
def test_a_url_of_a_real_folder_trains_in_that_folder(tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    with small_loop(f"{prefix}{tmp_path}/data/run", save_every_n=1, n_checkpoints_to_keep=1) as loop:
        loop.run(10)
    run = tmp_path / "data" / "run"
    assert [path.name for path in (*tmp_path.iterdir(), *run.glob("checkpoints/[0-9]*"))] == ["data", "10"]
    assert [step for step, _ in events.scalars(run / "eval")["metrics/loss"]] == [5, 10]
    assert traxel.load_model(run).training_step == 10


def test_a_file_url_of_another_machine_is_refused():
    with pytest.raises(UsageError, match="'runs' would be another machine"):
        traxel.load_model("file://runs/a")


def test_the_credentials_of_a_url_are_not_printed():
    with pytest.raises(UsageError, match="nothing://<hidden>@bucket") as refusal:
        traxel.load_model("nothing://ann:s3cret@bucket/run")
    assert "s3cret" not in str(refusal.value)


def test_an_unknown_kind_of_url_is_refused():
    with pytest.raises(UsageError, match="fsspec cannot open"):
        traxel.load_model("nothing://bucket/run")


STRAY_ERRORS = """
import asyncio, fsspec.asyn
from traxel import urls

async def fail(error):
    raise error

class Dropping(fsspec.asyn.AsyncFileSystem):
    protocol = "dropping"

    async def _ls(self, path, **options):
        for error in ConnectionResetError("a dropped connection"), ValueError("a bug in the driver"):
            asyncio.create_task(fail(error))
        await asyncio.sleep(0)
        return []

fsspec.register_implementation("dropping", Dropping)
urls.open_url("output_dir", "dropping://bucket/run")
"""


def test_a_drivers_stray_errors_are_shown_except_for_a_dropped_connection():
    ended = subprocess.run(
        [sys.executable, "-c", STRAY_ERRORS], env=python_environment(), capture_output=True, text=True, check=True
    )
    assert "ValueError: a bug in the driver" in ended.stderr
    assert "a dropped connection" not in ended.stderr


TRAIN = """
import os, sys, s3fs, traxel
from tests.support.runs import small_loop
from traxel import urls

urls.PATIENCE_SECONDS, put = 1, s3fs.S3FileSystem._pipe_file

async def stop_the_server_first(self, path, *arguments, **options):
    if path.endswith("checkpoints/15/model.pkl") and sys.argv[2]:
        os.kill(int(sys.argv[2]), 9)
    return await put(self, path, *arguments, **options)

s3fs.S3FileSystem._pipe_file = stop_the_server_first
s3fs.S3FileSystem().makedirs("bucket", exist_ok=True)
try:
    with small_loop("s3://bucket/run", save_every_n=1) as loop:
        print("from", loop.step)
        loop.run_until(20)
except traxel.RunError as error:
    sys.exit(str(error))
s3fs.S3FileSystem().get("bucket/run", sys.argv[1], recursive=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("minio"), reason="no MinIO server")
def test_an_s3_server_that_is_killed_in_mid_save(tmp_path):
    pytest.importorskip("s3fs")
    port = free_port()
    keys = {
        "AWS_ACCESS_KEY_ID": "dummy-user",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    client = python_environment(
        **keys,
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_MAX_ATTEMPTS="1",
        NO_PROXY="127.0.0.1",
    )
    settings = {
        "MINIO_ROOT_USER": "dummy-user",
        "MINIO_ROOT_PASSWORD": "dummy-secret",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }

    def is_up():
        with (
            contextlib.suppress(OSError),
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/minio/health/cluster"
            ),
        ):
            return True

    def train(kills_server):
        command = [
            "minio",
            "server",
            "--quiet",
            f"--address=127.0.0.1:{port}",
            f"--certs-dir={tmp_path}/certs",
            tmp_path / "disk",
        ]
        server = subprocess.Popen(command, env=os.environ | settings)
        try:
            events.wait_for(is_up)
            victim = str(server.pid) if kills_server else ""
            return subprocess.run(
                [sys.executable, "-c", TRAIN, tmp_path / "copy", victim], env=client, capture_output=True, text=True
            )
        finally:
            server.kill()
            server.wait()

    failed, resumed = train(kills_server=True), train(kills_server=False)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False), failed.stderr
    assert "Could not save step 15 in s3://bucket/run" in failed.stderr
    assert (resumed.returncode, resumed.stdout) == (0, "from 10\n"), resumed.stderr
    with small_loop(tmp_path / "local") as loop:
        loop.run(20)
    assert_same_run(tmp_path / "copy", tmp_path / "local")
    assert events.curves(tmp_path / "copy") == events.curves(tmp_path / "local")
