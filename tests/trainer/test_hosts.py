import json
import signal
import socket
import subprocess
import sys

import pytest

from tests.support import events
from tests.support.on_hosts import CASES
from tests.support.runs import assert_same_run, free_port, python_environment, record_of, run_python
from traxel.cli.main import main


def on_two_hosts(root, time):
    """Returns their statuses, and what the chief said. It gets a minute more than the other."""
    command = [sys.executable, "-m", "tests.support.on_hosts", root, f"127.0.0.1:{free_port()}"]
    environment = python_environment(JAX_PLATFORMS="cpu", GLOO_SOCKET_IFNAME="lo")
    with (root / "chief.log").open("w") as log:
        chief, other = (
            subprocess.Popen([*command, str(n), time], env=environment, stderr=None if n else log) for n in (0, 1)
        )
    try:
        other.wait(600)
        return chief.wait(60), other.returncode, (root / "chief.log").read_text()
    finally:
        chief.kill()
        other.kill()


@pytest.mark.slow
def test_two_hosts_share_the_work_stop_together_and_resume_exactly(tmp_path):
    *statuses, said = on_two_hosts(tmp_path, "first")
    assert (statuses, "Another host has failed or is gone" in said) == ([1, -signal.SIGKILL], True), said
    chiefs, others = (json.loads((tmp_path / f"report_{n}.json").read_text()) for n in (0, 1))
    assert len({*chiefs.pop("first_examples"), *others.pop("first_examples")}) == 96
    assert chiefs.pop("weights") == others.pop("weights")
    for report in chiefs, others:
        assert report.pop("splits_updates") == [True, True, *[sys.platform != "linux"] * 2]
        assert report.pop("gathered") == [0, 0, 0, 100_000]
    assert (
        chiefs
        == others
        == {case: record_of(tmp_path / "broken" / case)["step"] for case in CASES}
        == {"loop": 33, "gan": 33, "ppo": 48, "dqn": 48}
    )

    *statuses, said = on_two_hosts(tmp_path, "second")
    assert (statuses, "inexact" in said) == ([0, 0], False), said
    for case in CASES:
        assert_same_run(tmp_path / "broken" / case, tmp_path / "whole" / case)
        assert events.curves(tmp_path / "broken" / case) == events.curves(tmp_path / "whole" / case)
        assert len(list((tmp_path / "whole" / case / "train").iterdir())) == 1
    assert events.scalars(tmp_path / "whole" / "loop" / "eval")["metrics/mean"][-1] == (96, 50)
    source = record_of(tmp_path / "whole" / "ppo")["source"]
    assert source["collector/hosts/0/episode_seed"] != source["collector/hosts/1/episode_seed"]


LISTENS_ON = """
import sys
from pathlib import Path
from traxel.cli import cluster, flags
from traxel.trainer.distributed import hosts

# No backend is started, whose collectives would open a socket of their own.
hosts.wait_for_all, hosts.is_chief = lambda: None, lambda: True
with cluster.on_hosts(flags.make_parser().parse_args(["train", "--output_dir=run", *sys.argv[2:]])):
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    print(*(row[1][:-5] for row in rows if row[3] == "0A" and row[1].endswith(f":{int(sys.argv[1]):04X}")))
"""
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_launched", [False, True])
def test_the_coordinator_listens_on_its_address_alone(is_launched):
    port, name = free_port(), "LocalHost"  # As any host's name, it is known to be this machine only once resolved.
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": name, "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    slurm |= {"SLURM_LOCALID": "0", "JAX_COORDINATOR_PORT": str(port)}
    flags = ["--cluster"] if is_launched else [f"--coordinator_address={name}:{port}", "--n_hosts=1", "--host_id=0"]
    addresses = set(run_python(LISTENS_ON, port, *flags, **slurm).split())
    assert set() < addresses <= LOOPBACK


def test_a_port_that_is_taken_is_named(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        flags = [f"--coordinator_address={address}", "--n_hosts=2", "--host_id=0"]
        assert main(["train", f"--output_dir={tmp_path}", *flags]) == 2
    assert f"cannot listen on {address}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--n_hosts=2"], "Give all of"),
        (["--n_hosts=2", "--host_id=2", "--coordinator_address=127.0.0.1:1"], "hosts count from 0 to 1"),
        (["--n_hosts=2", "--host_id=0", "--coordinator_address=127.0.0.1"], "a free port"),
        (["--n_hosts=2", "--host_id=0", "--coordinator_address=127.0.0.1:65536"], "a free port"),
    ],
)
def test_bad_flags(flags, message, tmp_path, capsys):
    assert main(["train", f"--output_dir={tmp_path}", *flags]) == 2
    assert message in capsys.readouterr().err
