"""Trainers as users subclass them, for configs to import."""

import dataclasses

import gin
import jax.numpy as jnp

from tests.support.runs import blobs
from traxel import extend, rl, supervised
from traxel.rl.algorithms.awr.settings import AWRSettings
from traxel.trainer import Learner, Metric, Trainer, TrainingStepCallback


@gin.configurable
class PlainAwr(rl.AWR):
    pass


@gin.configurable
class BonusAwr(rl.AWR):
    def __init__(self, *args, bonus=0.1, **kwargs):
        self.bonus = bonus
        super().__init__(*args, **kwargs)


@gin.register
class DeepAwr(BonusAwr):
    def __init__(self, *args, beta=7.0, **kwargs):
        super().__init__(*args, beta=beta, **kwargs)


@dataclasses.dataclass(frozen=True)
class Bonus(extend.Settings):
    bonus: extend.Fraction = 0.1


@gin.configurable
class FlatAwr(rl.AWR):
    @extend.flat_settings
    def __init__(self, train_env, output_dir=None, *, own: Bonus, awr: AWRSettings, **kwargs):
        super().__init__(train_env, output_dir=output_dir, **extend.flat_values(awr), **kwargs)


@gin.configurable
class ClosedAwr(rl.AWR):
    def __init__(self, env, output_dir, random_seed, env_backend, monitor, dataset):
        super().__init__(env, output_dir=output_dir, random_seed=random_seed, monitor=monitor)


@gin.configurable
class StubbornAwr(rl.AWR):
    def __init__(self, *args, way, **kwargs):
        if way == "replaces":
            kwargs["beta"] = 3.0
        if way == "drops":
            del kwargs["beta"]
        super().__init__(*args, **{"beta": 3.0} if way == "repeats" else {}, **kwargs)


@gin.configurable
class TraxAwr(rl.AWR):
    def __init__(self, train_env, eval_env, output_dir, env_backend="gymnasium", **kwargs):
        super().__init__(train_env, eval_env, output_dir, env_backend=env_backend, **kwargs)


@gin.configurable
class NarrowAwr(rl.AWR):
    def __init__(self, train_env, output_dir=None):
        super().__init__(train_env, output_dir=output_dir)


@gin.configurable
class ForgetfulAwr(rl.AWR):
    def __init__(self, train_env, output_dir, model, **kwargs):
        super().__init__(train_env, output_dir=output_dir, model=model, n_envs=2, n_eval_episodes=0)


@gin.configurable
class PinnedAwr(rl.AWR):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, env_backend="gymnasium", **kwargs)


class UnmarkedAwr(rl.AWR):
    pass


@gin.configurable
def plain_python_awr(env, **kwargs):
    return rl.AWR(env, **kwargs)


@gin.configurable
class OwnLoop(supervised.Loop):
    def __init__(self, *args, note="none", eval_frequency=2, **kwargs):
        super().__init__(*args, eval_frequency=eval_frequency, **kwargs)


@gin.configurable
class PlainPpo(rl.PPO):
    pass


@gin.configurable
class Shrinking(Trainer):
    """Its one weight begins at 64, and each step multiplies it by `factor`."""

    declared_metrics = (Metric("size", mode="eval"),)

    def __init__(self, output_dir=None, *, factor=0.5, eval_frequency=2, **settings):
        self.factor = factor
        super().__init__(output_dir, eval_frequency=eval_frequency, **settings)

    def init_learner(self, key):
        return Learner({"w": jnp.float32(64)}, (), ())

    def train_step(self, key, clock):
        w = self.learner.weights["w"] * extend.value_at(self.factor, clock)
        self.learner = self.learner._replace(weights={"w": w})
        return {"own_loss": w}

    def measure(self, key):
        return {"size": self.learner.weights["w"]}


@gin.configurable
class ClosedShrinking(Shrinking):
    def __init__(self, output_dir=None):
        super().__init__(output_dir)


@gin.configurable
class NotingPpo(rl.PPO):
    """Leaves a file in its folder for each override that is called."""

    def note(self, method):
        (self.output_dir / f"{method}.called").touch()

    def reset(self, output_dir=None):
        super().reset(output_dir)
        self.note("reset")

    def train_epoch(self):
        self.note("train_epoch")
        super().train_epoch()

    def evaluate(self):
        self.note("evaluate")
        return super().evaluate()

    def save(self):
        self.note("save")
        super().save()


@gin.configurable
class StopAt(TrainingStepCallback):
    def __init__(self, loop=None, step=1):
        super().__init__(loop)
        self.step = step

    def on_step_end(self, step):
        if step >= self.step:
            self.loop.stop("That is enough.")


@gin.configurable
def small_inputs():
    return supervised.Inputs(blobs(), blobs(30), batch_size=8)
