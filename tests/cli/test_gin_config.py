"""gin as people type it."""

import math
import re
from pathlib import Path

import gin
import pytest

from tests.support.runs import files_of, record_of
from traxel import UsageError
from traxel.cli import registry
from traxel.cli.gin_config import writing
from traxel.cli.gin_config.reading import read_config

CLEAN = "# Café\ntrain_rl.env_name = 'Café-v0'\nMLP.layer_widths = \\\n\t(1,\n  2)\n"
TINY = "include 'ppo_cartpole'\ntrain_rl.steps = 0\n"


def read(*files, bindings=()):
    registry.register_all()
    return {binding.name: binding.value for binding in read_config(files, bindings).in_force().values()}


def train_rl(traxel, *bindings, file="ppo_cartpole"):
    flags = [f"--config={binding}" for binding in bindings]
    return traxel("train-rl", f"--config_file={file}", "--output_dir=run", "--config=train_rl.n_epochs=0", *flags)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode().rstrip(),
    ],
)
def test_files_as_editors_save_them(traxel, data):
    Path("saved.gin").write_bytes(data)
    Path("top.gin").write_text("include 'saved.gin'")
    assert read("top.gin") == {"train_rl.env_name": "Café-v0", "MLP.layer_widths": (1, 2)}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.encode("utf-8-sig") + b"# caf\xe9\n", "is not UTF-8: line 6 has the byte 0xe9"),
        (CLEAN.encode("cp1252"), "is not UTF-8: line 1 has the byte 0xe9"),
        (CLEAN.encode("utf-16"), "is not UTF-8: line 1"),
        (TINY.encode("utf-16-le"), "is binary, or UTF-16"),
    ],
    ids=["mixed", "cp1252", "utf-16", "utf-16 unmarked"],
)
def test_no_encoding_is_guessed(traxel, data, cause):
    Path("saved.gin").write_bytes(data)
    with pytest.raises(UsageError, match=f"^saved.gin {cause}.* Save it as UTF-8"):
        read("saved.gin")


@pytest.mark.parametrize("name", ["installed/configs/base.gin", "installed.configs/base.gin"])
def test_an_include_is_found_in_an_installed_package_of_which_nothing_runs(traxel, monkeypatch, name):
    Path("site/installed/configs").mkdir(parents=True)
    Path("site/installed/__init__.py").write_text("raise AssertionError('It ran.')")
    Path("site/installed/configs/base.gin").write_text("PPO.gamma = 0.5")
    monkeypatch.syspath_prepend(Path("site").resolve())
    Path("mine.gin").write_text(f"include '{name}'")
    assert read("mine.gin") == read(name) == {"PPO.gamma": 0.5}


def test_an_include_is_found_beside_its_file_before_the_working_directory(traxel):
    Path("cfg").mkdir()
    Path("cfg/a.gin").write_text("include 'base.gin'")
    Path("cfg/base.gin").write_text("PPO.gamma = 0.5")
    Path("base.gin").write_text("PPO.gamma = 0.1")
    assert read("cfg/a.gin") == {"PPO.gamma": 0.5}


def test_files_apply_in_order_and_then_bindings(traxel):
    Path("a.gin").write_text("PPO.gamma = 0.1\nPPO.lambda_ = 0.1\nPPO.n_envs = 1")
    Path("b.gin").write_text("PPO:\n  lambda_ = 0.2\n  n_envs = 2\n")
    assert read("a.gin", "b.gin", bindings=["PPO.n_envs=3"]) == {"PPO.gamma": 0.1, "PPO.lambda_": 0.2, "PPO.n_envs": 3}
    assert gin.query_parameter("PPO.n_envs") == 3


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("CartPole-v1", "CartPole-v1"),
        ("my_envs:Maze-v0", "my_envs:Maze-v0"),
        ("../runs/2 b", "../runs/2 b"),
        ("2026-12-25/lr=0.1", "2026-12-25/lr=0.1"),
        ("[torso, a/b, 3, true]", ["torso", "a/b", 3, True]),
        ("(1e-3, -2 )", (0.001, -2)),
        ("true", True),
        ("null", None),
        ("None", None),
        ("'true'", "true"),
        ("1e-3", 0.001),
    ],
)
def test_values_whose_quotes_the_shell_ate(traxel, typed, value):
    assert read(bindings=[f"train_rl.env_name={typed}"]) == {"train_rl.env_name": value}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("PPO.gama = 0.9", "line 3: PPO has no parameter 'gama'. Did you mean 'gamma'?"),
        ("PP0.gamma = 0.9", "line 3: gin knows nothing named 'PP0'. Did you mean 'PPO'?"),
        ("PPO.optimizer = @optax.adamm", "line 3: gin knows nothing named 'optax.adamm'. Did you mean 'optax.adam"),
        ("train_rl.gamma = 0.9", "Did you mean AWR.gamma or DQN.gamma or IQL.gamma or PPO.gamma or SAC.gamma or"),
        ("train_rl.output_dir = 'x'", "Use the flag --output_dir"),
        ("train_rl.env_name = CartPole-v1", "Write: train_rl.env_name = 'CartPole-v1'"),
        ("PPO.two_towers = true", "line 3: cannot parse `PPO.two_towers = true`. Write: PPO.two_towers = True"),
        ("PPO.n_envs = 2*4", "sums are not worked out"),
        ("train_rl.env_name = 'CartPole-v1", "A quote is not closed"),
        ("train_rl.env_name = \u2018CartPole-v1\u2019", "curly"),
        ("MLP.layer_widths = (64, 64", "line 3: cannot parse `MLP.layer_widths = (64, 64`. A bracket is not closed"),
        ("MLP.layer_widths = " + "(" * 5000 + ")" * 5000, "line 3: cannot parse"),
        (r"PPO.init_checkpoint = 'C:\new\table'", "control character"),
        (r"PPO.init_checkpoint = 'C:\Users\me'", "forward slashes"),
        ("PPO.gamma = %discont\ndiscount = 0.9", "the macro %discont is never given a value. Did you mean 'discount'?"),
        ("PPO.gamma = %a\na = %b\nb = %a", "macros refer to each other: a -> b -> a"),
        ("include 'mine.gin'", "in a cycle: mine.gin -> mine.gin"),
        ("include 'sub/absent.gin'", "there is no config 'sub/absent.gin' in /"),
        ("import no_such_module", "line 3: cannot import no_such_module"),
        ("#" * (1 << 20), "over 1 MiB"),
        ("include 'ppo_base'\n" * 200, "more than 100 files"),
        ("train_rl.steps = 1.5", "steps must be a whole number, 0 or more, but is 1.5"),
        ("PPO.gamma = 2", "mine.gin, line 3: gamma must be a number from 0 to 1, but is 2."),
        ("PPO.entropy_weight = @cosine_decay()", "cosine_decay needs a value for 'initial_value' and 'decay_steps'"),
        ("optax.adam.b1 = 1.5", "line 3: optax.adam.b1 must be a number from 0 to 1"),
        ("PPO.gamma = 1/3", "sums are not worked out"),
        ("PPO.optimizer = 'adam'", "@optax.adam"),
        ("PPO.optimizer = @optax.adam()", "drop the parentheses"),
        ("train_rl.trainer_class = @MLP", "trainer_class must be a trainer's class"),
        (
            "PPO.entropy_weight = @cosine_decay_schedule()\ncosine_decay_schedule:\n  init_value=1\n  decay_steps=0",
            "optax.cosine_decay_schedule refuses its bindings",
        ),
        ("optax.adam.nesterov = %gin.REQUIRED", "line 3: optax.adam.nesterov is %gin.REQUIRED, and nothing gives it"),
        ("PPO.env_kwargs = {'a': %a}\na = [%gin.REQUIRED]", "line 4: a is %gin.REQUIRED"),
        ("m0 = 1\n" + "".join(f"m{n + 1} = [%m{n}, %m{n}]\n" for n in range(40)), "m13 grows to more than"),
        ("".join(f"m{n} = %m{n + 1}\n" for n in range(2000)) + "m2000 = 1", "line 3: m0 nests brackets and references"),
        ("PPO.env_kwargs = " + "[" * 80 + "]" * 80, "more than 64 deep"),
        (
            "PPO.value_clip = @cosine_decay()\ncosine_decay.initial_value = @cosine_decay()",
            "line 4: cosine_decay.initial_value needs its own value",
        ),
        ("PPO.model = @SerializedModel\nSerializedModel.seq_model = @SerializedModel", "needs its own value"),
        # These have no effect.
        (
            "PPO.learning_rate = 0.1\nlearning_rate/linear_decay.initial_value = 1e-5",
            "line 4: learning_rate/linear_decay.initial_value has no effect",
        ),
        ("optax.sgd.momentum = 0.9", "line 3: optax.sgd.momentum has no effect: this run never calls optax.sgd"),
        ("train.steps = 5", "train.steps has no effect"),
        ("learning_rte/linear_decay.final_value = 1", "in the scope 'learning_rte'. Did you mean 'learning_rate'?"),
        ("linear_decay.initial_value = 1", "bindings in narrower scopes replace it"),
        ("gamma = 0.9", "nothing in use refers to the macro %gamma. Did you mean PPO.gamma?"),
        (
            "PPO.random_seed = 1",
            "Python passes random_seed when it calls PPO, and that wins. Bind train_rl.random_seed",
        ),
        ("optax.adam.learning_rate = 1", "Bind PPO.learning_rate instead"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_in_the_top_file_is_named_before_a_folder_is_made(traxel, line, message):
    Path("mine.gin").write_text(TINY + line)
    result = train_rl(traxel, file="mine.gin")
    assert (result.status, Path("run").exists()) == (2, False)
    assert message in result.err
    assert re.fullmatch(r"(.* is bound twice: .*\n)?traxel: error: .*\n", result.err), result.err


def test_an_idle_binding_is_an_error_on_the_command_line_and_in_an_include(traxel):
    assert "--config=typo/PPO.gamma=0.5: typo/PPO.gamma has no effect" in train_rl(traxel, "typo/PPO.gamma=0.5").err
    Path("shared.gin").write_text("PPO.optimizer = @optax.adam\noptax.adam.learning_rate = 1e-5")
    Path("mine.gin").write_text(TINY + "include 'shared.gin'\nPPO.optimizer = @optax.adam")
    result = train_rl(traxel, file="mine.gin")
    assert (result.status, Path("run").exists()) == (2, False)
    assert "error: shared.gin, line 2: optax.adam.learning_rate has no effect" in result.err


def test_replacing_a_reference_is_no_mistake_of_the_file_that_configured_it(traxel):
    Path("mine.gin").write_text(TINY + "PPO.gamma = %discount\ndiscount = 0.9\noptax.adam.nesterov = %gin.REQUIRED")
    replacements = ["PPO.gamma=0.5", "PPO.learning_rate=0.1", "PPO.optimizer=@optax.sgd", "optax.adam.nesterov=True"]
    result = train_rl(traxel, *replacements, file="mine.gin")
    assert (result.status, result.err.count("has no effect")) == (2, 1)
    assert "error: --config=optax.adam.nesterov=True: optax.adam.nesterov has no effect" in result.err


def test_a_binding_may_serve_another_point_of_the_sweep(traxel):
    Path("shared.gin").write_text("optax.sgd.momentum = 0.5")
    Path("mine.gin").write_text(TINY + "include 'shared.gin'")
    sweep = "--sweep=PPO.optimizer=[@optax.adam, @optax.sgd]"
    result = traxel("train-rl", "--config_file=mine.gin", "--output_dir=run", sweep)
    assert (result.status, result.err) == (0, "")


def test_a_binding_that_a_shipped_include_replaces_is_refused(traxel):
    Path("mine.gin").write_text("PPO.gamma = 0.5\nPPO.n_envs = 8\n" + TINY)
    pattern = r"traxel: error: mine.gin, line 1: PPO.gamma has no effect: .*ppo_cartpole.gin, line \d+ replaces it.*\n"
    assert re.fullmatch(pattern, train_rl(traxel, file="mine.gin").err)


def test_all_mistakes_come_at_once(traxel):
    lines = ["PPO.gama = 1", "MLP.layer_widths = (1,", "PPO.n_envs = 2*4", "PP0.model = @MPL", "PPO.gamma = %g"]
    Path("mine.gin").write_text("\n".join(lines))
    first, *problems = train_rl(traxel, "PPO.lambda=1", file="mine.gin").err.splitlines()
    assert first == "traxel: error: The config has 7 problems."
    places = [*(f"  mine.gin, line {n}" for n in (1, 2, 3, 4, 4)), "  --config=PPO.lambda=1", "  mine.gin, line 5"]
    assert [problem.partition(": ")[0] for problem in problems] == places


def test_a_configurable_may_be_used_inside_itself_under_a_scope(traxel):
    bindings = ["Controlled.value = @inner/Controlled()", "inner/Controlled.value = 1"]
    assert list(read(bindings=bindings)) == ["Controlled.value", "inner/Controlled.value"]


def test_every_literal_is_written_so_that_gin_reads_it(traxel):
    value = {"range": (-math.inf, math.inf), "inf": "an 'inf' \"inf\"\n", 1: [-2j, b"\xff", (), -0.0]}
    registry.register_all()
    key = "", "traxel.rl.PPO", "env_kwargs"
    gin.parse_config(writing.config_text([], writing.as_bindings({key: value})))
    assert gin.query_parameter("PPO.env_kwargs") == value


def test_a_home_that_nobody_has_is_one_line(traxel):
    result = traxel("train-rl", "--config_file=ppo_cartpole", "--output_dir=~no_such_user")
    assert result.status == 2
    assert re.fullmatch(r"traxel: error: --output_dir is ~no_such_user, .* Write ~/no_such_user .*\n", result.err)


def test_what_only_a_reset_calls_is_in_use_and_an_edited_config_is_checked(traxel):
    Path("levels.py").write_text("""
import gin
from tests.support.envs import Counter

@gin.configurable
def level(length=1):
    return length

@gin.configurable
class Levelled(Counter):
    def reset(self, **options):
        self.length = level()
        return super().reset(**options)
""")
    Path("mine.gin").write_text("import levels\ntrain_rl.env_name = @Levelled\ntrain_rl.n_epochs = 1\nlevel.length = 7")
    assert traxel("train-rl", "--config_file=mine.gin", "--output_dir=run").err == ""
    assert record_of("run")["history"]["rl"]["rl/avg_length"]["values"].tolist() == [7]
    result = traxel("train-rl", "--config_file=mine.gin", "--config=typo/level.length=2", "--output_dir=other")
    assert (result.status, "never called in the scope 'typo'" in result.err, files_of("other")) == (2, True, {})
    with Path("run/config.gin").open("a") as config:
        config.write("learning_rate = 0.5\n")
    result = traxel("train-rl", "--output_dir=run")
    assert (result.status, "Did you mean PPO.learning_rate?" in result.err) == (2, True)


def test_a_key_bound_twice_shows_where_the_value_came_from(traxel):
    Path("mine.gin").write_text(TINY + "PPO.gamma = 0.5\n\nPPO.gamma = 0.7")
    expected = "PPO.gamma is bound twice: 0.7 from mine.gin, line 5 replaces 0.5 from mine.gin, line 3."
    assert expected in train_rl(traxel, file="mine.gin").err


def test_the_users_own_configurables_are_bound_in_workers_too(traxel):
    Path("own_counter.py").write_text("""
import gin
from tests.support.envs import Counter

@gin.configurable
def make_counter(reward=1.0, **options):
    return Counter(reward=reward)
""")
    Path("mine.gin").write_text("""
import own_counter
train_rl.env_name = @make_counter
make_counter.reward = %pay
pay = 5
train_rl.n_epochs = 1
PPO.n_workers = 1
""")
    result = traxel("train-rl", "--config_file=mine.gin", "--output_dir=run")
    assert result.status == 0, result.err
    assert record_of("run")["history"]["rl"]["rl/avg_return"]["values"].tolist() == [15]
    assert "import own_counter\n" in Path("run/config.gin").read_text()
