import sys
from pathlib import Path

import pytest

from traxel import UsageError, imports

TELLS = "open(__file__ + '.ran', 'w').close()\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in ("received", "helper", "mine", "group"):
            del sys.modules[name]


def write(name, text=TELLS):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    "source", ["received", "received/config.gin", "received/checkpoints/8", "received/snapshots/8/model.pkl", "link"]
)
@pytest.mark.parametrize(("cwd", "module"), [(".", "received.helper"), ("received", "helper")])
def test_a_module_in_the_runs_folder_is_refused_until_the_caller_imports_it(tmp_path, monkeypatch, source, cwd, module):
    for name in ("__init__.py", "helper.py", "config.gin", "checkpoints/8/model.pkl", "snapshots/8/model.pkl"):
        write(f"received/{name}")
    Path("link").symlink_to("received")
    monkeypatch.chdir(cwd)
    search_path = list(sys.path)
    with pytest.raises(UsageError, match=f"--import={module},"), imports.named_by(tmp_path / source):
        imports.import_module(module)
    assert not list(tmp_path.rglob("*.ran"))
    assert sys.path == search_path
    named = imports.import_module(module)
    with imports.named_by(tmp_path / source):
        assert imports.import_module(module) is named
    assert (tmp_path / "received/helper.py.ran").exists()


def test_a_members_folder_includes_its_group():
    write("group/group.json")
    write("group/helper.py")
    write("group/gamma=0.9/seed_0/model.pkl")
    with pytest.raises(UsageError, match="same folder"), imports.named_by(Path("group/gamma=0.9/seed_0")):
        imports.import_env_module("group.helper:Env-v0")
    assert not Path("group/helper.py.ran").exists()


def test_a_link_out_of_the_folder_and_a_way_through_another_module_are_refused(tmp_path):
    write("elsewhere.py")
    write("mine.py", "import received.helper")
    Path("received").mkdir()
    Path("received/helper.py").symlink_to(tmp_path / "elsewhere.py")
    for module in ("received.helper", "mine"):
        with pytest.raises(UsageError, match="same folder"), imports.named_by(Path("received")):
            imports.import_module(module)
    assert not list(tmp_path.rglob("*.ran"))


def test_another_module_is_announced_before_it_runs(messages, tmp_path):
    write("mine/__init__.py", "")
    write("mine/envs.py", "import logging; logging.getLogger('traxel').warning('It runs.')")
    write("mine/__main__.py")
    with imports.named_by(Path("received")):
        imports.import_env_module("mine.envs:Env-v0")
        imports.import_env_module("mine.envs:Env-v0")
        with pytest.raises(UsageError, match="is a program"):
            imports.import_module("mine.__main__")
    assert messages.messages == [
        f"Importing mine ({tmp_path}/mine/__init__.py), which received asks for.",
        f"Importing mine.envs ({tmp_path}/mine/envs.py), which received asks for.",
        "It runs.",
    ]


def test_an_installed_module_leaves_the_working_directory_off_the_path():
    write("colorsys.py")
    search_path = list(sys.path)
    assert imports.import_module("colorsys").rgb_to_hsv(0, 0, 0) == (0, 0, 0)
    assert sys.path == search_path
