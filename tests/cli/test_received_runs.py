"""Someone else's run, with code in its folder. Each command and loader is tried from outside it and inside."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest

import traxel as library
from tests.cli.test_groups import SMALL
from tests.support.runs import files_of
from traxel import UsageError, rl
from traxel.cli.main import main

pytestmark = pytest.mark.slow

ENV = "received.helper:Received-v0"
TELLS = "open(__file__ + '.ran', 'w').close()\n"
HELPER = f"""{TELLS}
import gymnasium
gymnasium.register("Received-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
"""


def forget():
    gymnasium.registry.pop("Received-v0", None)
    for name in ("received", "received.helper"):
        sys.modules.pop(name, None)


def add_helper(folder):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "helper.py").write_text(HELPER)


def has_run():
    return any(Path.cwd().rglob("*.ran"))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        add_helper("received")
        Path("small.gin").write_text(f"import received.helper\n{SMALL.replace('CartPole-v1', ENV).replace('64', '32')}")
        assert main(["train-rl", "--config_file=small.gin", "--output_dir=group", "--n_seeds=1"]) == 0
        shutil.copytree("group/seed_5", "policy")
        bindings = ["--config=import received.helper", "--config=train.steps=1"]
        assert main(["train", "--config_file=mlp_digits", *bindings, "--output_dir=model"]) == 0
    forget()
    return folder


@pytest.fixture(params=["outside", "inside"])
def receive(request, originals, traxel, monkeypatch):
    """Returns a function that lays out a run, moves to the working directory, and returns the run's path from there."""

    def receive(kind, *, with_import=True):
        config = shutil.copytree(originals / kind, Path("received")) / "config.gin"
        if not with_import:
            config.write_text(config.read_text().replace("import received.helper", ""))
        if request.param == "inside":
            monkeypatch.chdir("received")
        add_helper("received")
        return "." if request.param == "inside" else "received"

    yield receive
    forget()


@pytest.mark.parametrize(
    ("kind", "with_import", "command"),
    [
        *((kind, with_import, "train-rl --output_dir={}") for kind in ("policy", "group") for with_import in (1, 0)),
        ("policy", True, "train-rl --config_file={}/config.gin --output_dir=again"),
        ("policy", True, "evaluate {}"),
        ("policy", False, "evaluate {}"),
        ("policy", False, "evaluate {}/snapshots/32/model.pkl"),
        ("policy", False, "record {} --to=played"),
        ("group", True, "evaluate {}"),
        ("group", False, "evaluate {}/seed_5"),
        ("model", True, "train --output_dir={}"),
        ("model", True, "evaluate {}"),
    ],
)
def test_a_command_that_needs_the_runs_code_refuses(traxel, receive, kind, with_import, command):
    arguments, before = command.format(receive(kind, with_import=with_import)).split(), files_of(".")
    result = traxel(*arguments)
    assert (has_run(), result.status, "--import=received.helper" in result.err) == (False, 2, True), result.err
    assert files_of(".") == before


@pytest.mark.parametrize(
    "sweep",
    [f"train_rl.env_name=['{ENV}']", "PPO.gamma=[0.9]\nimport received.helper\nvalues=[0.9]"],
    ids=["id", "import"],
)
def test_a_stored_sweep_cannot_name_the_runs_code(traxel, receive, sweep):
    folder = Path(receive("group", with_import=False))
    shutil.rmtree(folder / "seed_5")
    (folder / "config.gin").write_text(SMALL)
    manifest = json.loads((folder / "group.json").read_text())
    (folder / "group.json").write_text(json.dumps(manifest | {"sweeps": [sweep]}))
    result = traxel("train-rl", f"--output_dir={folder}")
    assert (has_run(), result.status, "received.helper" in result.err) == (False, 2, True), result.err


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("policy", "inspect"),
        ("group", "inspect"),
        ("policy", "plot --to=a.csv"),
        ("policy", "export --to=a.safetensors"),
        ("policy", "evaluate --env_name=CartPole-v1 --n_episodes=1"),
    ],
)
def test_the_other_commands_do_without_it(traxel, receive, kind, command):
    result = traxel(*command.split(), receive(kind))
    assert (has_run(), result.status) == (False, 0), result.err
    assert str(Path.cwd()) not in sys.path  # Any optional package that a library tries could come from there.


def test_sampling_does_without_it(traxel, receive):
    result = traxel("sample", receive("model"))
    assert (has_run(), "language model" in result.err) == (False, True), result.err


def test_the_loaders_do_without_it(receive, monkeypatch):
    run = receive("policy")
    monkeypatch.syspath_prepend(Path.cwd())  # As in a notebook.
    policy = library.load_policy(run)
    assert library.inspect_run(run)["step"] == library.load_history(run).latest("rl", "rl/avg_return")[0] == 32
    for load in (library.load_model, library.load_world_model):
        with pytest.raises(UsageError, match="policy"):
            load(run)
    with pytest.raises(UsageError, match="import it first"):
        policy.evaluate()
    with pytest.raises(UsageError, match="not fit"):
        rl.PPO("CartPole-v1", init_checkpoint=run)
    assert not has_run()
    assert policy.evaluate(ENV, n_episodes=1).lengths == [3]


@pytest.mark.parametrize("flag", ["--import=received.helper", f"--env_name={ENV}"])
def test_the_caller_may_name_it(traxel, receive, flag):
    result = traxel("evaluate", receive("policy"), flag, "--n_episodes=1", "--json")
    assert (json.loads(result.out)["lengths"], "Importing" in result.err) == ([3], False)


def test_training_goes_on_once_the_caller_names_it(traxel, receive):
    run = receive("model")
    assert traxel("train", f"--output_dir={run}", "--import=received.helper", "--config=train.steps=2").status == 0
    assert library.inspect_run(run)["step"] == 2


@pytest.mark.parametrize("with_import", [True, False])
def test_a_module_outside_the_folder_is_announced(traxel, originals, tmp_path, request, with_import):
    request.addfinalizer(forget)
    shutil.copytree(originals / "policy", "run")
    if not with_import:
        Path("run/config.gin").unlink()
    add_helper("received")
    result = traxel("evaluate", "run", "--n_episodes=1")
    announced = re.findall(r"Importing (\S+) \((.*)\)", result.err)
    assert (result.status, announced) == (0, [("received.helper", f"{tmp_path}/received/helper.py")])


def test_no_file_of_the_run_stands_in_for_a_package(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals / "policy", tmp_path / "run"))
    Path("jax_plugins").mkdir()
    for name in ("numpy.py", "argparse.py", "jax_plugins/helper.py"):
        Path(name).write_text(TELLS)
    command = [sys.executable, "-m", "traxel", "evaluate", ".", "--env_name=CartPole-v1", "--n_episodes=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (has_run(), result.returncode) == (False, 0), result.stderr
