"""A base class's bindings reach its subclasses."""

from pathlib import Path

import pytest

from tests.support import events
from tests.support.runs import assert_same_run, files_of, record_of

# The sizes of `small_awr`.
CONFIG = """
import tests.support.subclasses
include 'awr_cartpole'
train_rl.trainer_class = @{kind}
train_rl.random_seed = 0
train_rl.steps = {steps}
MLP.layer_widths = (8,)
AWR.n_envs = 2
AWR.n_interactions_per_epoch = 16
AWR.batch_size = 8
AWR.n_actor_updates = 3
AWR.n_critic_updates = 2
AWR.replay_capacity = 100
AWR.normalize_observations = False
AWR.n_eval_episodes = 0
"""


@pytest.fixture
def train(traxel):
    def run(kind, *bindings, lines="", steps=0, flags=(), folder="run"):
        """Without a kind, it goes on from the folder's own config."""
        if kind:
            Path("mine.gin").write_text(CONFIG.format(kind=kind, steps=steps) + lines)
        flags = [*flags, *["--config_file=mine.gin"] * bool(kind), *(f"--config={each}" for each in bindings)]
        return traxel("train-rl", f"--output_dir={folder}", *flags)

    return run


def settings(*names, folder="run"):
    return [record_of(folder)["settings"][name] for name in names]


def changes():
    return [(change["name"], change["old"], change["new"]) for change in record_of("run")["changes"]]


@pytest.mark.parametrize("kind", ["PlainAwr", "FlatAwr"])
def test_a_subclass_gets_its_bases_bindings(train, kind):
    assert train(kind).err == ""
    assert settings("trainer", "n_envs", "beta", "actor_learning_rate", "eval_every_n") == [kind, 2, 1.0, 3e-4, 5]


def test_a_constructor_as_in_trax_is_served_and_its_defaults_hold(train):
    assert train("TraxAwr").err == ""
    assert settings("eval_env", "env_backend") == [None, "gymnasium"]


def test_a_subclass_trains_as_its_base_does_and_resumes_from_its_own_config(train):
    assert train("AWR", steps=32, folder="stock").status == 0
    assert train("DeepAwr", steps=16).err == ""
    lines = {"AWR.beta = 1.0", "MLP.layer_widths = (8,)", "BonusAwr.bonus = 0.1", "DeepAwr.max_timestep = None"}
    assert lines <= set(Path("run/config.gin").read_text().splitlines())
    columns = events.hparams("run")
    assert (columns["beta"], columns["bonus"], [name for name in columns if "AWR." in name]) == (1, 0.1, [])
    assert train(None, "train_rl.steps=32").status == 0
    assert changes() == [("train_rl.steps", "16", "32")]
    assert_same_run("run", "stock")


def test_the_nearest_class_wins_and_any_binding_beats_a_default(train):
    lines = """
rate = 0.25
AWR.beta = 2
AWR.gamma = 0.1
BonusAwr.gamma = 0.2
DeepAwr.gamma = 0.3
AWR.lambda_ = 0.1
BonusAwr.lambda_ = 0.2
BonusAwr.bonus = 0.5
fast/AWR.critic_learning_rate = %rate
PolicyBasedTrainer.max_timestep = 9
Trainer.n_checkpoints_to_keep = 1
"""
    assert train("fast/DeepAwr", lines=lines).err == ""
    names = "beta", "gamma", "lambda_", "bonus", "critic_learning_rate", "max_timestep", "n_checkpoints_to_keep"
    assert settings(*names) == [2, 0.3, 0.2, 0.5, 0.25, 9, 1]


@pytest.mark.slow
def test_a_change_is_reported_once_under_whichever_class_it_is_bound(train):
    assert train("BonusAwr", steps=16).status == 0
    assert train(None, "BonusAwr.beta=1.0", "AWR.max_gradient_norm=None").err == ""
    assert train(None, "train_rl.steps=32", "BonusAwr.beta=2.0", "AWR.max_timestep=9").status == 0
    expected = {("BonusAwr.beta", "1.0", "2.0"), ("AWR.max_timestep", "None", "9"), ("train_rl.steps", "16", "32")}
    assert set(changes()) == expected
    assert settings("beta", "max_timestep") == [2, 9]


def test_a_bases_binding_can_be_swept(train):
    assert train("BonusAwr", flags=["--sweep=AWR.beta=[2, 3]"]).status == 0
    assert sorted(settings("beta", folder=each.parent)[0] for each in Path("run").glob("*/*/model.pkl")) == [2, 3]


def test_a_shipped_decay_follows_the_budget_of_a_subclass(traxel):
    bindings = ["train_rl.trainer_class=@PlainPpo", "train_rl.steps=5e4", "train_rl.n_epochs=0"]
    flags = ["--import=tests.support.subclasses", *(f"--config={each}" for each in bindings)]
    assert traxel("train-rl", "--config_file=ppo_cartpole", "--output_dir=run", *flags).err == ""
    assert "decay_steps=50000" in settings("learning_rate")[0]


@pytest.mark.parametrize(
    ("kind", "bindings", "message"),
    [
        ("ClosedAwr", [], "awr_base.gin, line 13: AWR.beta has no effect: ClosedAwr does not take beta."),
        ("StubbornAwr", ["StubbornAwr.way='replaces'"], "AWR.beta has no effect: StubbornAwr gives AWR another beta."),
        ("StubbornAwr", ["StubbornAwr.way='drops'"], "AWR.beta has no effect: StubbornAwr does not pass beta on"),
        ("StubbornAwr", ["StubbornAwr.way='repeats'"], "AWR.beta has no effect: the subclass's constructor passes"),
        ("NarrowAwr", [], "train_rl gives NarrowAwr random_seed, env_backend, monitor, which the"),
        ("ForgetfulAwr", [], "ForgetfulAwr would train without the config's settings"),
        ("PinnedAwr", [], "Make env_backend a parameter of that constructor"),
        ("UnmarkedAwr", [], "Mark the class UnmarkedAwr @gin.configurable."),
        ("plain_python_awr", [], "AWR.beta has no effect: gin does not build this AWR."),
        ("BonusAwr", ["PPO.gamma=0.5"], "PPO.gamma has no effect: this run never calls PPO."),
        ("BonusAwr", ["Trainer.eval_frequency=5"], "Trainer.eval_frequency has no effect: AWR does not take"),
        ("BonusAwr", ["AWR.random_seed=5"], "Bind train_rl.random_seed instead."),
        ("BonusAwr", ["BonusAwr.beta=2", "AWR.beta=3"], "AWR.beta has no effect: BonusAwr.beta, from --config"),
        ("BonusAwr", ["slow/AWR.beta=3"], "AWR is never called in the scope 'slow'."),
        ("BonusAwr", ["BonusAwr.gama=0.5"], "gama=0.5: BonusAwr has no parameter 'gama'. Did you mean 'gamma'?"),
        ("BonusAwr", ["BonusAwr.bonsu=0.5"], "BonusAwr has no parameter 'bonsu'. Did you mean 'bonus'?"),
        ("PolicyBasedTrainer", [], "PolicyBasedTrainer, which has no `solve`"),
    ],
)
def test_a_binding_that_would_not_arrive_is_refused_by_name(train, kind, bindings, message):
    result = train(kind, *bindings)
    assert (result.status, files_of("run")) == (2, {})
    assert message in result.err


@pytest.mark.slow
def test_a_run_that_began_without_its_bases_bindings_goes_on_only_without_them(train):
    """The first release stored such a run with bindings of the subclass alone, as this config gives."""
    own = CONFIG.format(kind="PlainAwr", steps=16).replace("AWR.", "PlainAwr.").replace("include 'awr_cartpole'", "")
    Path("own.gin").write_text(f"{own}train_rl.env_name = 'CartPole-v1'\nPlainAwr.model = @MLP")
    assert train(None, flags=["--config_file=own.gin"]).status == 0
    before = files_of("run")
    result = train("PlainAwr", steps=32)
    assert (result.status, files_of("run")) == (2, before)
    assert "was trained without these bindings" in result.err
    assert "AWR.actor_learning_rate" in result.err
    assert train(None, "train_rl.steps=32").status == 0
    assert changes() == [("train_rl.steps", "16", "32")]
