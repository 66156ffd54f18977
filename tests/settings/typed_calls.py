"""Calls that only mypy reads, in `make lint`. It also reports an `ignore` where it finds no error."""

from pathlib import Path
from typing import Any, assert_type

import optax

import traxel
from traxel import models, rl, supervised, trainer, world_model


class Subclass(rl.AWR):
    def __init__(self, *args: Any, bonus: float = 0.1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class WithoutConstructor(rl.PPO):
    pass


def right_calls(task: supervised.TrainTask) -> None:
    ppo = rl.PPO(
        "CartPole-v1",
        output_dir=Path("run"),
        gamma=1,
        learning_rate=optax.linear_schedule(1e-3, 0, 100),
        entropy_weight=trainer.reduce_on_plateau(trainer.linear_decay(0.1, 100), patience=2),
        max_gradient_norm=None,
        eval_temperatures=[0, 0.5],
        checkpoints_at=range(10, 50, 10),
        init_checkpoint="other",
        init_prefixes=["torso"],
        snapshot_dir=Path("snapshots"),
        callbacks=[supervised.EarlyStopping(patience=3), supervised.Profile],
    )
    assert_type(ppo, rl.PPO)
    Subclass("CartPole-v1", bonus=1, beta=2)
    supervised.Loop(models.MLP((8,)), (task,), eval_at=[1, 2])
    supervised.train("run", models.MLP((8,)), supervised.digits, frozen_weights="head").run(1)
    assert_type(traxel.load_policy("run").evaluate(n_episodes=2, video="play.gif").mean, float)


def wrong_keywords(policy: rl.Policy, model: supervised.TrainedModel) -> None:
    rl.PPO("CartPole-v1", gama=0.9)  # type: ignore[call-arg]
    WithoutConstructor("CartPole-v1", gama=0.9)  # type: ignore[call-arg]
    rl.DQN("CartPole-v1", clip_epsilon=0.2)  # type: ignore[call-arg]
    rl.AWR("CartPole-v1", bta=1)  # type: ignore[call-arg]
    rl.BehaviorCloning(datset="play")  # type: ignore[call-arg]
    world_model.SimPLe("CartPole-v1", gama=0.9)  # type: ignore[call-arg]
    world_model.episode_inputs("play", windw=3)  # type: ignore[call-arg]
    supervised.Loop(None, [], eval_frequncy=5)  # type: ignore[call-arg]
    supervised.train("run", stps=5)  # type: ignore[call-arg]
    supervised.EarlyStopping(patince=3)  # type: ignore[call-arg]
    trainer.reduce_on_plateau(0.1, patince=3)  # type: ignore[call-arg]
    policy.evaluate(n_episode=2)  # type: ignore[call-arg]
    policy.record("play", n_episode=2)  # type: ignore[call-arg]
    model.sample(n_token=2)  # type: ignore[call-arg]


def wrong_keywords_for_a_base(agent: rl.PolicyBasedTrainer, any_trainer: trainer.Trainer) -> None:
    rl.PolicyBasedTrainer.__init__(agent, "CartPole-v1", n_env=2)  # type: ignore[call-arg]
    trainer.Trainer.__init__(any_trainer, "run", eval_frequncy=5)  # type: ignore[call-arg]


def wrong_types() -> None:
    rl.PPO("CartPole-v1", gamma="high")  # type: ignore[arg-type]
    rl.PPO("CartPole-v1", gamma=None)  # type: ignore[arg-type]
    rl.PPO("CartPole-v1", n_envs=1.5)  # type: ignore[arg-type]
    rl.PPO("CartPole-v1", learning_rate="fast")  # type: ignore[arg-type]
    rl.PPO("CartPole-v1", output_dir=3)  # type: ignore[arg-type]
