"""A secret among an environment's arguments reaches the environment, and nothing else."""

import functools
import logging
import sys
import traceback

import gymnasium
import pytest

import traxel
from tests.support.envs import Counter
from tests.support.runs import assert_identical, files_of, small_ppo
from traxel import UsageError
from traxel.rl.envs.registry import EnvSettings, open_env

SECRET = "hunter2-of-the-test"
KWARGS = {"length": 5, "login": {"api_key": SECRET}}


class Remote(Counter):
    def __init__(self, login, **options):
        if not login["api_key"].startswith("hunter"):
            raise TypeError(f"the server refused {login['api_key']}")
        super().__init__(**options)


@pytest.fixture(autouse=True)
def remote_id(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Remote-v0", gymnasium.envs.registration.EnvSpec("Remote-v0", Remote))


def test_it_is_not_stored_and_is_asked_for_by_name(tmp_path, monkeypatch, caplog):
    with small_ppo("Remote-v0", tmp_path, env_kwargs=KWARGS) as trainer:
        trainer.run(16)
        episodes = trainer.state.source
    assert [name for name, content in files_of(tmp_path).items() if SECRET.encode() in content] == []
    policy = traxel.load_policy(tmp_path)
    with pytest.raises(UsageError, match=r"needs api_key.* TRAXEL_SECRET_API_KEY"):
        policy.evaluate()
    assert policy.evaluate(n_episodes=1, env_kwargs={"login": KWARGS["login"]}).lengths == [5]
    monkeypatch.setenv("TRAXEL_SECRET_API_KEY", "hunter3")
    assert policy.evaluate(n_episodes=1).lengths == [5]
    # A new key is the same environment, whether it is given or comes from the variable.
    for kwargs in KWARGS | {"login": {"api_key": "hunter4"}}, policy.settings["env_kwargs"]:
        with small_ppo("Remote-v0", tmp_path, env_kwargs=kwargs) as trainer:
            assert_identical(trainer.state.source, episodes)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("Remote-v0", KWARGS | {"colour": 1}),
        ("Remote-v0", {"login": {"api_key": f"old-{SECRET}"}}),
        (functools.partial(Remote, login={"api_key": f"old-{SECRET}"}), None),
        ("CartPole-v1", {"url": f"https://me:{SECRET}@example.com"}),
    ],
)
def test_no_error_shows_it(env, kwargs):
    with pytest.raises(UsageError, match="Check env_kwargs") as raised:
        open_env(env, EnvSettings(env_kwargs=kwargs))
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_a_module_in_the_runs_folder_runs_only_if_the_caller_names_it(tmp_path, monkeypatch):
    (tmp_path / "received").mkdir()
    (tmp_path / "received" / "helper.py").write_text("open('has_run', 'w').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    with small_ppo("received.helper:Remote-v0", "received", env_kwargs={"login": {"api_key": SECRET}}) as trainer:
        trainer.save()
    del sys.modules["received.helper"], sys.modules["received"]
    (tmp_path / "has_run").unlink()
    policy, settings = traxel.load_policy("received"), {"n_episodes": 1, "env_kwargs": {"login": KWARGS["login"]}}
    with pytest.raises(UsageError, match=r"asks for the module received\.helper"):
        policy.evaluate(**settings)
    assert not (tmp_path / "has_run").exists()
    assert policy.evaluate("received.helper:Remote-v0", **settings).lengths == [3]
    assert (tmp_path / "has_run").exists()
    del sys.modules["received.helper"], sys.modules["received"]
