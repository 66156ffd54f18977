"""What a user of Trax is told about its names."""

import inspect
import re

import gin
import pytest

from tests.support.runs import REPOSITORY
from traxel import UsageError, rl, supervised, trax_names
from traxel.cli import registry
from traxel.cli.gin_config import internals
from traxel.cli.main import main

TRAXS_CONFIG = {
    "import trax.rl": "drop it",
    "Adam.b1 = 0.8": "use optax.adam.b1",
    "Adam.clip_grad_norm = 0.5": "use train.max_gradient_norm or PPO.max_gradient_norm",
    "PureMLP.layer_widths = (8,)": "use MLP.layer_widths",
    "RLTask.env = 'CartPole-v1'": "use train_rl.env_name",
    "PPOJoint.value_loss_coeff = 0": "use PPO.value_weight",
    "PPO.n_evals = 16": "use PPO.n_eval_episodes",
    "PPO.model = @trax.models.MLP": "use MLP",
    "PPO.optimizer = @trax.optimizers.Adam": "use optax.adam",
    "train.eval_steps = 10": "use Inputs.n_eval_batches",
    "lr_schedules.constant.value = 0.1": "drop it: give the number itself",
    "train_rl.light_rl_trainer = @DQN": "use train_rl.trainer_class",
}


def test_a_trax_config_gets_all_its_replacements_at_once(tmp_path, capsys):
    (tmp_path / "old.gin").write_text("\n".join(TRAXS_CONFIG))
    assert main(["train-rl", f"--config_file={tmp_path}/old.gin", f"--output_dir={tmp_path}/run"]) == 2
    first, *problems = capsys.readouterr().err.splitlines()
    gin.clear_config()
    assert first == f"traxel: error: The config has {len(TRAXS_CONFIG)} problems. See docs/how-to/trax.md."
    for number, (problem, advice) in enumerate(zip(problems, TRAXS_CONFIG.values(), strict=True), start=1):
        assert re.search(rf"line {number}: \S+ is Trax's; {re.escape(advice)}", problem), problem


@pytest.mark.parametrize(
    ("owner", "replacements"),
    [
        (
            rl.PPO,
            {"c1": "value_weight", "c2": "entropy_weight", "n_evals": "n_eval_episodes", "epsilon": "clip_epsilon"},
        ),
        (rl.DQN, {"eval_steps": "max_timestep_eval", "epsilon": "exploration_rate"}),
        (rl.AWR, {"temperature": "beta", "value_optimizer": "critic_optimizer"}),
        (supervised.train, {"eval_steps": "Inputs.n_eval_batches or EvalTask.n_eval_batches"}),
        (supervised.EvalTask, {"eval_steps": "n_eval_batches"}),
    ],
)
def test_each_name_gets_its_replacement_on_that_owner_and_no_guess(owner, replacements):
    with pytest.raises(UsageError) as refusal:
        owner(None, **dict.fromkeys(replacements, 1))
    assert str(refusal.value).splitlines() == [
        f"{owner.__name__} has no setting {old!r}. {old} is Trax's; use {new}. See docs/how-to/trax.md."
        for old, new in replacements.items()
    ]


def test_a_flag_gets_its_replacement(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train-rl", "--output_dir=run", "--parallelize_envs"])
    assert "--parallelize_envs is Trax's; use --config=PPO.n_workers=N" in capsys.readouterr().err


def test_every_replacement_exists():
    registry.register_all()
    ours = [name for name in internals.full_names() if name.startswith(("traxel.", "optax."))]
    owners = {internals.short_name(name): internals.parameters_of(name) for name in ours}
    owners["Loop"] = inspect.signature(supervised.Loop).parameters
    names = {*owners, *(each for owner in owners for name in owners[owner] for each in (name, f"{owner}.{name}"))}
    replacements = [*trax_names.CLASSES_AND_FUNCTIONS.values(), *trax_names.ARGUMENTS.values()]
    assert {name for replacement in replacements for name in replacement.names} - names == set()


def test_the_page_for_trax_users_has_every_name_that_points_to_it():
    page = (REPOSITORY / trax_names.PAGE).read_text()
    assert sorted(name for name in trax_names.TRAX_NAMES if f"`{name.rpartition('.')[2]}`" not in page) == []
