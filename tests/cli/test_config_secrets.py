"""A config's secrets reach the environment, and nothing else."""

from pathlib import Path

import pytest

from tests.support.runs import files_of, record_of

SERVICE = """
from tests.support.envs import Counter
import gymnasium

def connect(api_key, url, auth):
    assert (api_key, url, auth) == ("sk-4f9a", "https://ann:hunter2@example.org/v1", ("ann-77", "pw-13x")), "wrong"
    return Counter()

gymnasium.register("Service-v0", connect)
"""
CONFIG = """# Ann gave me sk-4f9a. Don't use api_key = 'sk-0ld1'.
train_rl.env_name = 'service:Service-v0'
train_rl.n_epochs = 1
PPO.n_envs = 1
PPO.n_interactions_per_epoch = 6
PPO.n_eval_episodes = 0
mine = 'sk-4f9a'
chosen = %mine
PPO.env_kwargs = {
    'api_key':
        %chosen,
    'url': "https://ann:hunter2@example.org/v1",
    'auth': ('ann-77', 'pw-13x'),
}
"""
VARIABLES = {
    "TRAXEL_SECRET_MINE": "sk-4f9a",
    "TRAXEL_SECRET_URL": "https://ann:hunter2@example.org/v1",
    "TRAXEL_SECRET_AUTH_0": "ann-77",
    "TRAXEL_SECRET_AUTH_1": "pw-13x",
}
SECRETS = ["sk-4f9a", "sk-0ld1", "hunter2", "ann-77", "pw-13x"]


def leaks(*results):
    texts = {name: data.decode("latin-1") for name, data in files_of("run").items()}
    texts["output"] = "".join(result.out + result.err for result in results)
    return [(name, secret) for name, text in texts.items() for secret in SECRETS if secret in text]


def test_no_secret_is_written_and_a_resume_asks_for_each_by_name(traxel, monkeypatch):
    Path("service.py").write_text(SERVICE)
    Path("run").mkdir()
    Path("run/config.gin").write_text(CONFIG)
    kept = traxel("train-rl", "--output_dir=run")
    assert (kept.status, files_of("run")) == (2, {"config.gin": CONFIG.encode()})
    Path("run/config.gin").rename("mine.gin")
    first = traxel("train-rl", "--output_dir=run", "--config_file=mine.gin")
    assert (first.status, leaks(first)) == (0, [])

    before, resume = files_of("run"), ["train-rl", "--output_dir=run", "--config=train_rl.n_epochs=2"]
    refused = traxel(*resume)
    assert (refused.status, files_of("run")) == (2, before)
    assert [name for name in VARIABLES if name not in refused.err or name not in first.out] == []

    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    resumed = traxel(*resume)
    assert (resumed.status, leaks(refused, resumed)) == (0, [])
    assert [change["name"] for change in record_of("run")["changes"]] == ["train_rl.n_epochs"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=api_key=sk-4f9a"], "api_key has no effect"),
        (["--config=a=sk-4f9a", "--config=DQN.env_kwargs={'token': %a}"], "--config=a=<hidden>: a has no effect"),
        (["--config=PPO.env_kwarg={'password': 'hunter2'}"], "Did you mean 'env_kwargs'"),
        (["--config=PPO.env_kwargs={'user: 'ann', 'password': 'hunter2'}"], "cannot parse"),
        (["--config=PPO.env_kwargs={'password': hunter2}"], "cannot parse"),
        (["--config=PPO.gamma='s3://ann:hunter2@example.org'"], "gamma must be a number"),
        (["--sweep=PPO.env_kwargs=[{'api_key': 'sk-4f9a'}, {}]"], "none may hold a secret"),
        (["--config=a=''", "--config=PPO.env_kwargs={'token': %a}", "--sweep=a=['sk-4f9a']"], "none may hold a secret"),
        (
            ["--config=a='sk-4f9a'", "--config=PPO.env_kwargs={'key': %a}", "--config=PPO.gamma=%a", "--debug"],
            "gamma must",
        ),
        (["--config_file=typed.gin"], "line 1: cannot parse `a = <hidden>`. Write: a = '<hidden>'"),
    ],
)
def test_no_message_shows_a_secret(traxel, flags, message):
    Path("typed.gin").write_text("a = hunter2\nPPO.env_kwargs = {'password': %a}")
    result = traxel("train-rl", "--config_file=ppo_cartpole", "--output_dir=run", *flags)
    assert (result.status, leaks(result)) == (2, [])
    assert message in result.err
