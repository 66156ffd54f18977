"""One small run for each trainer and collector. A new trainer joins the resume contract by a line here.

As a program, it runs a case and sends itself a signal at a chosen moment.
"""

import logging
import os
import sys
from pathlib import Path

import gymnasium
import numpy as np
import optax
from flax import linen

from examples.bit_flipping import BitFlipping
from examples.gan import GAN
from examples.ppo_kl_penalty import PenalizedPPO
from tests.support.curricula import wrapped
from tests.support.envs import Numbered, TwoSteps, two_steps_log
from tests.support.goals import Point
from tests.support.networks import tiny_lm, tiny_transformer
from tests.support.runs import REPOSITORY, small_awr, small_dqn, small_iql, small_loop, small_ppo, small_sac, small_td3
from tests.support.shops import shop_with_two_orders
from tests.support.worlds import (
    imagining,
    small_mbpo,
    small_simple,
    tiny_serialized_policy,
    tiny_world_model,
    train_tiny_ensemble,
)
from traxel import world_model
from traxel.models import MLP, NatureCNN
from traxel.rl import BehaviorCloning
from traxel.supervised import EvalTask, Inputs, Loop, Pipeline, TrainingStepCallback, TrainTask, chrf, cross_entropy
from traxel.trainer import Monitor, linear_decay, reduce_on_plateau

SHARDS = REPOSITORY / "tests" / "rl" / "datasets" / "dopamine"
N_STEPS = 192
SAVING = {"save_every_steps": 48, "snapshot_every_steps": 96}


class Noisy(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(8)(x))
        return linen.Dense(3)(linen.Dropout(0.2, deterministic=not train)(x))


def loop(folder, **settings):
    task = {"learning_rate": linear_decay(0.01, 300)}
    return small_loop(folder, model=Noisy(), task=task, eval_frequency=20, checkpoint_lowest="loss", **settings)


class Counter(TrainingStepCallback):
    n_calls = 0

    def on_step_begin(self, step):
        self.n_calls += 1
        self.loop.log_summary({"n_calls": self.n_calls}, "counter", stdout=False)

    def get_state(self):
        return self.n_calls

    def set_state(self, state):
        self.n_calls = state


def tasks(folder, **settings):
    sequences = [(np.arange(n % 7 + 1), np.arange(n % 7 + 1)) for n in range(50)]
    data = Pipeline(sequences, bucket_boundaries=(4, 8), pool_size=16)
    stream = Pipeline(
        lambda: ((np.full(8, n % 7), np.full(8, n % 7)) for n in range(30)),
        shuffle=True,
        pool_size=7,
        augment=lambda inputs, targets, rng: (rng.permutation(inputs), targets),
    )
    rate = reduce_on_plateau(0.01, patience=1, min_improvement=0.5)
    both = [TrainTask(data, learning_rate=rate, batch_size=4), TrainTask(stream, optimizer=optax.sgd, batch_size=4)]
    eval_task = EvalTask(Pipeline(sequences, bucket_boundaries=8), {"loss": cross_entropy})
    return Loop(
        tiny_lm(7, dropout=0.1),
        both,
        eval_task,
        folder,
        callbacks=Counter,
        eval_frequency=20,
        random_seed=0,
        ema_decay=0.9,
        **settings,
    )


def translation(folder, **settings):
    pairs = [(np.arange(n % 7 + 1) + 2, np.array([n % 5 + 2, 1])) for n in range(50)]
    inputs = Inputs(Pipeline(pairs, bucket_boundaries=(4, 8), pool_size=16), eval_fraction=0.2)
    task = TrainTask(inputs.train_data, batch_size=4, class_weights="balanced")
    model, eval_task = tiny_transformer(9, dropout=0.1), EvalTask(inputs.eval_data, [chrf])
    return Loop(model, task, eval_task, folder, eval_frequency=20, random_seed=0, checkpoint_highest="chrf", **settings)


def serialized_model(folder, **settings):
    inputs = world_model.episode_inputs(env_name="CartPole-v1", n_steps=200, window=2)
    task, eval_task = (
        TrainTask(inputs.train_data, world_model.world_model_loss, batch_size=4),
        EvalTask(inputs.eval_data, {"loss": world_model.world_model_loss}),
    )
    return Loop(
        tiny_world_model(),
        task,
        eval_task,
        folder,
        callbacks=world_model.SerializedModelEvaluation,
        eval_frequency=20,
        random_seed=0,
        **settings,
    )


def gan(folder, **settings):
    sizes = {"width": 8, "batch_size": 16, "eval_frequency": 20, "learning_rate": linear_decay(0.01, 300)}
    return GAN(folder, checkpoint_lowest="distance", **{"random_seed": 0} | sizes | settings)


def rl(make, env, **own):
    options = {
        "model": MLP((8,), out_activation=True, dropout=0.1),
        "normalize_observations": True,
        "len_history_for_policy": 3,
        "max_timestep": 21,
        "n_eval_episodes": 2,
        "eval_every_n": 3,
        "max_timestep_eval": 25,
        "eval_temperatures": (1.0,),
        "checkpoint_highest": "raw_reward_mean/temperature_1.0",
    }
    return lambda folder, **settings: make(env, folder, **options | own | settings)


def ppo(env, **own):
    return rl(small_ppo, env, learning_rate=linear_decay(0.01, 300), normalize_rewards=True, **own)


def penalized_ppo(env, folder, **settings):
    sizes = {"n_envs": 2, "n_interactions_per_epoch": 16, "n_passes": 2, "kl_weight": linear_decay(3, 300)}
    return PenalizedPPO(env, output_dir=folder, random_seed=0, **sizes | settings)


def dqn(env, **own):
    options = {
        "exploration_rate": linear_decay(1, 150),
        "n_step_return": 2,
        "priority_exponent": 0.6,
        "target_sync_steps": 20,
    }
    return rl(small_dqn, env, **options | own)


def dqn_from_imagination(env, folder, **settings):
    model_run = Path(folder).parent / "world_model"
    if not Path(folder).exists():
        train_tiny_ensemble(model_run, env)
    options = {"exploration_rate": linear_decay(1, 150), "priority_exponent": 0.6, "imagined_replay_steps": 150}
    return imagining(small_dqn, env, model_run, folder, 96, **options | settings)


def small_cloning(env, folder, **settings):
    return BehaviorCloning(env, output_dir=folder, random_seed=0, n_interactions_per_epoch=16, batch_size=8, **settings)


class Curriculum(TrainingStepCallback):
    """Has no state of its own. An epoch is 8 steps of each environment, so most calls fall in mid-episode."""

    def on_step_end(self, step):
        distances = self.loop.call_envs("distance")
        self.loop.log_summary({"distance": sum(distances)}, "curriculum", stdout=False)
        self.loop.call_envs("harder", by=0.25 if distances[0] > distances[1] else 0.5)


OFFLINE = {"dataset": SHARDS, "n_resident_shards": 1, "redraw_every_n": 2, "max_timestep": None}
SERIALIZED = {
    "model": tiny_serialized_policy(n_layers=1, observation_range=(-2, 2)),
    "normalize_observations": False,
    "len_history_for_policy": 4,
}
TINY_CNN = NatureCNN((2,), (8,), (8,), 4)

LOG = two_steps_log(np.linspace(-1, 1, 20))
LOG |= {"timeouts": np.zeros_like(LOG["terminals"])}

CASES = {
    "loop": loop,
    "loop-tasks": tasks,
    "loop-translation": translation,
    "gan": gan,
    "ppo-compiled": ppo("Pendulum-v1"),
    "ppo-host": ppo("CartPole-v1", env_backend="gymnasium"),
    "ppo-workers": ppo("CartPole-v1", n_workers=1, work_beside_workers=True, async_mode=True),
    "ppo-curriculum": ppo(wrapped, n_workers=1, work_beside_workers=True, callbacks=[Curriculum]),
    "ppo-vector": ppo(lambda: gymnasium.make_vec("CartPole-v1", 2, "sync")),
    "ppo-memory": rl(penalized_ppo, "CartPole-v1", memory="lstm", memory_size=4, async_mode=True),
    "ppo-together": ppo(
        shop_with_two_orders, action_masks=True, memory="gru", memory_size=4, n_workers=2, log_info=("profit",)
    ),
    "ppo-hopper": ppo("Hopper-v5"),
    "ppo-lunarlander": ppo("LunarLander-v3", max_timestep=None),
    "ppo-bipedalwalker": ppo("BipedalWalker-v3"),
    "dqn-compiled": dqn("CartPole-v1"),
    "dqn-host": dqn("CartPole-v1", env_backend="gymnasium", priority_exponent=0),
    "dqn-atari": dqn(
        "ALE/Breakout-v5", model=TINY_CNN, replay_location="host", end_on_life_loss=True, max_timestep=None
    ),
    "dqn-offline": dqn(Numbered, exploration_rate=None, **OFFLINE),
    "cloning": rl(small_cloning, Numbered, **OFFLINE),
    "world-model": serialized_model,
    "ppo-serialized": ppo("CartPole-v1", env_backend="gymnasium", **SERIALIZED),
    "awr-serialized": rl(small_awr, "Pendulum-v1", **SERIALIZED),
    "simple": rl(small_simple, "CartPole-v1", env_backend="gymnasium"),
    "mbpo": rl(
        small_mbpo,
        "Pendulum-v1",
        n_updates_per_round=1,
        len_history_for_policy=1,
        simulated_horizon=linear_decay(1, 150, 4),
    ),
    "dqn-imagined": rl(dqn_from_imagination, "CartPole-v1", env_backend="gymnasium", n_step_return=2),
    "sac": rl(small_sac, "Pendulum-v1", n_step_return=2, priority_exponent=0.6, target_sync_updates=3),
    "td3-hindsight": rl(small_td3, Point(), hindsight="future", policy_delay=3),
    "dqn-quantiles-hindsight": dqn(BitFlipping, n_quantiles=3, hindsight="episode"),
    "iql": rl(small_iql, TwoSteps, dataset=LOG, max_timestep=None),
    "awr-compiled": rl(small_awr, "Pendulum-v1"),
    "awr-host": rl(small_awr, "CartPole-v1", env_backend="gymnasium"),
}


class Saboteur(Monitor):
    """Signals this process at a step, or in the first save from there on, just before it commits.

    If `when` names a phase, the step is that phase's.
    """

    def __init__(self, signals, step, when):
        self.signals, self.step, self.when = signals, step, when

    def on_progress(self, trainer):
        if (trainer.phase_steps | {"training": trainer.step}).get(self.when) == self.step:
            self.strike()
        if trainer.step == self.step and self.when == "saving":
            replace = Path.replace

            def strike_first(path, target):
                if target.parent == trainer.output_dir.resolve():
                    self.strike()
                return replace(path, target)

            Path.replace = strike_first

    def strike(self):
        for number in self.signals:
            os.kill(os.getpid(), number)


if __name__ == "__main__":
    case, folder, step, when, *signals = sys.argv[1:]
    logging.basicConfig()  # Each line then starts with its level and its logger's name.
    with CASES[case](folder, **SAVING, monitor=Saboteur(map(int, signals), int(step), when)) as trainer:
        trainer.run_until(N_STEPS)
