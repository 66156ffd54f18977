"""How the decays of shipped configs meet the user's budget."""

import re
import shutil
from pathlib import Path

import gin
import pytest

from tests.support.runs import files_of, record_of
from traxel.cli import registry, shipped
from traxel.cli.gin_config import budgets, reading

PPO = ["train-rl", "--config_file=ppo_cartpole", "--config=PPO.n_passes=1", "--config=PPO.n_eval_episodes=0"]


def rates(folder):
    """Each is logged at its epoch's end."""
    curve = record_of(folder)["history"]["train"]["training/learning_rate"]
    return curve["values"].tolist()


def lengths(name, *bindings):
    registry.register_all()
    config = reading.read_config([name], bindings)
    budgets.fit_decays(config, recorded=None)
    gin.clear_config()
    return {b.name: b.value for b in config.in_force().values() if b.key[2] in ("decay_steps", "warmup_steps")}


@pytest.mark.slow
def test_a_new_run_decays_over_its_budget_and_a_resumed_one_keeps_its_schedule(traxel):
    assert traxel(*PPO, "--output_dir=run", "--config=train_rl.steps=1024", "--config=train_rl.n_epochs=2").status == 0
    shutil.copytree("run", "other")
    assert traxel(*PPO, "--output_dir=run", "--config=train_rl.steps=768").status == 0
    assert rates("run") == pytest.approx([7.5e-4, 5e-4, 2.5e-4])
    branch = traxel(*PPO, "--output_dir=branch", "--config=train_rl.steps=768", "--config=PPO.resume_from=other")
    assert (branch.status, rates("branch")) == (0, rates("run"))

    before = files_of("run")
    for command in (PPO, ["train-rl"]):
        refused = traxel(*command, "--output_dir=run", "--config=train_rl.steps=2048")
        assert (refused.status, files_of("run")) == (2, before)
        assert "has decayed to zero by step 1,024, so the steps from 1,024 to 2,048 would train nothing" in refused.err
    fix = re.search(r"add (--config=\S+)\.", refused.err)[1]
    assert traxel("train-rl", "--output_dir=run", "--config=train_rl.steps=2048", fix).status == 0
    assert rates("run")[3:] == pytest.approx([1e-3 * (1 - step / 2048) for step in range(1024, 2049, 256)])


def test_the_budget_of_a_config_that_the_user_put_in_the_folder_is_followed_too(traxel):
    Path("run").mkdir()
    Path("run/config.gin").write_text("include 'ppo_cartpole'\ntrain_rl.steps = 1024\ntrain_rl.n_epochs = 1")
    assert traxel("train-rl", *PPO[2:], "--output_dir=run").status == 0
    assert rates("run") == pytest.approx([7.5e-4])


def test_a_run_whose_decay_did_not_follow_its_budget_goes_on_with_it(traxel):
    """The first release began every run so."""
    short = [*PPO, "--output_dir=run", "--config=train_rl.steps=256"]
    assert traxel(*short, "--config=linear_decay.decay_steps=100_000").status == 0
    assert traxel(*short, "--config=train_rl.steps=512").status == 0
    assert rates("run") == pytest.approx([1e-3 * (1 - step / 100_000) for step in (256, 512)])
    assert [change["name"] for change in record_of("run")["changes"]] == ["train_rl.steps"]


def test_a_length_of_the_users_own_stays_and_a_budget_beyond_it_writes_nothing(traxel):
    result = traxel(*PPO, "--output_dir=run", "--config=train_rl.steps=1024", "--config=linear_decay.decay_steps=512")
    assert (result.status, files_of("run")) == (2, {})
    assert "add --config=linear_decay.decay_steps=1024." in result.err


@pytest.mark.slow
def test_each_run_of_a_group_follows_its_own_budget(traxel):
    group = ["--output_dir=run", "--config=train_rl.random_seed=0", "--sweep=train_rl.steps=[512, 1024]"]
    assert traxel(*PPO, *group, "--config=train_rl.n_epochs=1").status == 0
    assert traxel("train-rl", "--output_dir=run", "--config=train_rl.n_epochs=2").status == 0
    assert [rates(f"run/train_rl.steps={n}/seed_0")[1] for n in (512, 1024)] == pytest.approx([0, 5e-4])


@pytest.mark.parametrize("name", shipped.names())
def test_just_the_lengths_that_say_so_follow_the_budget_and_none_moves_by_default(name):
    budget = f"{shipped.command_for(name).replace('-', '_')}.steps"
    text = Path(shipped.folder(), f"{name.removeprefix('offline_') if 'awr' in name else name}.gin").read_text()
    marked = dict(re.findall(r"(\S+) = (\S+)  # Follows the budget", text))
    n_imagined = sum(map(int, re.findall(r"n_imagined_steps = (\S+)", text)))
    default, raised = lengths(name), lengths(name, f"{budget} = 3e8")
    assert {key: default[key] for key in marked} == {key: int(value) for key, value in marked.items()}
    assert [key for key in raised if raised[key] == n_imagined + 3e8] == list(marked)
    assert {key for key in raised if raised[key] != default[key] and "warmup_steps" not in key} == set(marked)


def test_a_warm_up_keeps_its_share_of_a_decay():
    assert list(lengths("transformer_lm_text", "train.steps = 60").values()) == [2, 60]


def test_a_decay_spans_the_imagined_steps_too():
    assert set(lengths("ppo_cartpole", "PPO.n_imagined_steps = 5e4", "train_rl.steps = 0").values()) == {50_000}
    assert set(lengths("ppo_pendulum_from_world_model", "PPO.n_imagined_steps = 1000").values()) == {7144}
