"""Bindings for the user's own code, of which gin keeps no record until it is called."""

import sys
from pathlib import Path

import pytest

from tests.support.runs import files_of, record_of

MODULE = """
import gin, gymnasium
from tests.support.envs import Counter

@gin.configurable
def bonus(size=0):
    return size

@gin.configurable
def unused(size=0):
    return size

@gin.configurable
def make(reward=1.0, **options):
    return Counter(reward=reward)

@gin.configurable
def forward(pay=1.0, **options):
    return Counter(reward=options.get("override", pay))

class Paid(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, {reward}, *rest

gymnasium.register("{name}-v0", Paid)
"""
SMALL = "train_rl.n_epochs = 1\nPPO.n_envs = 1\nPPO.n_interactions_per_epoch = 6\nPPO.n_eval_episodes = 0\n"


@pytest.fixture
def write(traxel, tmp_path):
    """gin cannot forget a name, so each test's module and its configurables get their own."""
    name = tmp_path.name.lower()

    def write_files(reward, bindings):
        Path(f"{name}.py").write_text(MODULE.format(reward=reward, name=name))
        Path("mine.gin").write_text(f"{SMALL}train_rl.env_name = '{name}:{name}-v0'\n" + bindings.format(own=name))
        return name

    yield write_files
    sys.modules.pop(name, None)


def returns():
    return record_of("run")["history"]["rl"]["rl/avg_return"]["values"].tolist()


@pytest.mark.parametrize(
    ("reward", "bindings"),
    [
        ("gin.query_parameter('%pay')", "import {own}\npay = 5"),
        ("gin.query_parameter('%' + 'pay')", "pay = 5"),
        ("bonus()", "import {own}\n{own}.bonus.size = %pay\npay = 5"),
    ],
    ids=["queried", "queried by a computed name", "called in a step"],
)
def test_what_is_first_read_in_training_trains_and_resumes(traxel, write, reward, bindings):
    write(reward, bindings)
    assert traxel("train-rl", "--config_file=mine.gin", "--output_dir=run").err == ""
    result = traxel("train-rl", "--output_dir=run", "--config=train_rl.n_epochs=2")
    assert (result.status, returns()) == (0, [15, 15]), result.err


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ("pay = 5\npey = 6", "nothing in use refers to the macro %pey"),
        ("pay = 5\n{own}.unused.size = 1", "this run never calls"),
        ("pay = 5\ntypo/{own}.bonus.size = 1", "is never called in the scope 'typo'"),
        ("pay = 5\nPPO.eval_env = @{own}.make\nPPO.n_eval_episodes = 1\n{own}.make.length = 1", "goes into **kwargs"),
        ("pay = 5\nPPO.eval_env = @{own}.forward\nPPO.n_eval_episodes = 1\n{own}.forward.payy = 1", "mean 'pay'?"),
    ],
    ids=["macro", "configurable", "scope", "unread kwargs", "typo into kwargs"],
)
def test_what_the_code_cannot_read_is_refused_in_an_include_too(traxel, write, bindings, message):
    name = write("gin.query_parameter('%pay') + bonus()", "import {own}\ninclude 'shared.gin'")
    Path("shared.gin").write_text(bindings.format(own=name))
    result = traxel("train-rl", "--config_file=mine.gin", "--output_dir=run")
    assert (result.status, result.err.count("\n"), files_of("run")) == (2, 1, {})
    assert message in result.err


def test_a_class_with_a_metaclass_takes_the_bindings_of_its_constructor(traxel):
    Path("nnx_body.py").write_text("""
import gin
from flax import nnx

@gin.configurable
class NNXBody(nnx.Module):
    def __init__(self, width, *, rngs):
        self.layer = nnx.Linear(4, width, rngs=rngs)

    def __call__(self, x):
        return self.layer(x)
""")
    Path("mine.gin").write_text("import nnx_body\ntrain_rl.env_name = 'CartPole-v1'\nPPO.model = @NNXBody")
    command = ["train-rl", "--config_file=mine.gin", "--config=train_rl.steps=0", "--output_dir=run"]
    assert "NNXBody has no parameter 'widht'. Did you mean 'width'?" in traxel(*command, "--config=NNXBody.widht=5").err
    result = traxel(*command, "--config=NNXBody.width=5")
    assert (result.status, result.err) == (0, "")


def test_what_the_code_might_have_called_and_did_not_is_named_at_the_end(traxel, write):
    write("1.0 or bonus()", "import {own}\n{own}.bonus.size = 2")
    result = traxel("train-rl", "--config_file=mine.gin", "--output_dir=run")
    assert (result.status, "bonus.size has had no effect: nothing has called it" in result.err) == (0, True)


def test_a_macro_comes_before_the_module_that_queries_it_and_after_the_one_with_its_constant(traxel, write):
    name = write("PAY", "pay = 5\nimport {own}\nlength = %{own}.TWO\nPPO.env_kwargs = {{'length': %length}}")
    with Path(f"{name}.py").open("a") as module:
        module.write(f"PAY = gin.query_parameter('%pay')\ngin.constant('{name}.TWO', 2)\n")
    assert traxel("train-rl", "--config_file=mine.gin", "--output_dir=run").status == 0
    lines = Path("run/config.gin").read_text().splitlines()
    assert lines.index("pay = 5") < lines.index(f"import {name}") < lines.index(f"length = %{name}.TWO")


def test_infinity_reads_back_from_a_runs_config_and_from_the_first_releases(traxel, write):
    write("1.0", "PPO.env_kwargs = {{'length': 1e999}}")
    assert traxel("train-rl", "--config_file=mine.gin", "--output_dir=run").status == 0
    written = Path("run/config.gin").read_text()
    assert "PPO.env_kwargs = {'length': 1e999}" in written
    for text in (written, written.replace("1e999", "inf")):
        Path("run/config.gin").write_text(text)
        result = traxel("train-rl", "--output_dir=run")
        assert (result.status, result.err, "already finished" in result.out) == (0, "", True)


def test_the_config_imports_a_module_that_came_in_by_the_environments_id(traxel, write):
    name = write("1.0", "")
    Path(f"{name}.py").write_text(Path(f"{name}.py").read_text().replace("class Paid", "@gin.configurable\nclass Paid"))
    assert traxel("train-rl", "--config_file=mine.gin", "--output_dir=run").status == 0
    text = Path("run/config.gin").read_text()
    assert text.index(f"import {name}\n") < text.index("Paid.reward = 1.0")


@pytest.mark.parametrize(
    "line",
    [
        "import received.helper",
        "include 'more.gin'",
        "train_rl.env_name = 'received.helper:Env-v0'",
        "PPO.eval_env = %env\nenv = 'received.helper:Env-v0'",
    ],
)
@pytest.mark.parametrize(
    "flags", [["--output_dir=received"], ["--output_dir=new", "--config_file=received/config.gin"]]
)
def test_training_runs_no_code_that_came_with_a_run(traxel, line, flags):
    Path("received/checkpoints").mkdir(parents=True)
    Path("received/helper.py").write_text("open('ran', 'w').close()")
    Path("received/more.gin").write_text("from received import helper")
    Path("received/config.gin").write_text(f"include 'ppo_cartpole'\ntrain_rl.steps = 0\n{line}")
    result = traxel("train-rl", *flags)
    assert (result.status, Path("ran").exists()) == (2, False)
    assert "--import=received.helper" in result.err
