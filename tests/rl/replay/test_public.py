"""A user reads a trainer's replay buffer, gives it their own, and asks for one in an algorithm."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.envs import Numbered
from tests.support.resumable import SHARDS
from tests.support.runs import assert_identical, assert_same_run, small_awr, small_dqn
from traxel import UsageError, extend, rl
from traxel.models import MLP
from traxel.trainer import Learner, TrainingStepCallback


class Counting(gymnasium.Env):
    """Sees 0, 1, 2, 3, and is paid what it sees next. Odd episodes terminate there, and even ones are cut."""

    observation_space = gymnasium.spaces.Box(0, 3, (1,))
    action_space = gymnasium.spaces.Discrete(2, start=5)
    n_episodes = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        self.n_episodes += self.time == 3
        ends = [self.time == 3 and self.n_episodes % 2 == odd for odd in (1, 0)]
        return np.float32([self.time]), float(self.time), *ends, {}


class Watcher(rl.PolicyBasedTrainer):
    """Learns nothing, and keeps its latest batch. The reward stands for the error."""

    default_n_envs = 2

    def __init__(self, env=Counting, output_dir=None, spec=None, **settings):
        self._asked = {"batch_size": 8, "gamma": 0.5, "default_capacity": 40} | (spec or {})
        super().__init__(env, None, output_dir, model=MLP((1,)), n_eval_episodes=0, random_seed=0, **settings)

    def solve(self, problem):
        network = extend.PolicyAndValue(problem.observation_space, problem.action_space, problem.body)

        def learn(learner, replay, key, clock):
            def update(learner, batch, key):
                return learner._replace(extras=batch.reward), batch.reward, {}

            return extend.learn_from_batches(update, learner, replay, key, clock)

        def init(key):
            return Learner(*network.init(key), (), jnp.zeros(8))

        algorithm = extend.ReplayAlgorithm(init, network.actor(), network.observe, learn)
        return extend.Solution(algorithm, network, extend.Pace(8), {}, replay=extend.ReplaySpec(**self._asked))


@dataclasses.dataclass(frozen=True)
class Noting(extend.Replay):
    """Scales rewards as they are added, notes each in its row, and counts the updates."""

    scale: float = 10.0

    def initial_state(self):
        return {"rewards": jnp.zeros(self.capacity), "n_updates": jnp.int32(0)}

    def add(self, rollout):
        rewards = self.state["rewards"].at[self.indices_for(rollout)].set(rollout.reward)
        added = super().add(rollout._replace(reward=self.scale * rollout.reward))
        return added.with_state(self.state | {"rewards": rewards})

    def read(self, indices, key):
        return super().read(indices, key)._replace(weight=self.state["rewards"][indices])

    def with_errors(self, batch, errors):
        return super().with_errors(batch, errors).with_state(self.state | {"n_updates": self.state["n_updates"] + 1})


def test_a_callback_reads_whole_episodes_under_d4rls_names():
    class Reader(TrainingStepCallback):
        def on_step_end(self, step):
            seen.append((self.loop.replay.size, self.loop.replay.transitions()))

    seen = []
    with Watcher(callbacks=[Reader], spec={"n_step_return": 2}, replay_location="host") as trainer:
        assert trainer.replay.transitions()["rewards"].shape == (0,)
        with pytest.raises(UsageError, match="too few transitions"):
            trainer.replay.sample(1)
        trainer.run(40)
    # Each of two environments has played 8 steps, in three episodes.
    size, steps = seen[1]
    assert size == 16 + 6
    assert steps["observations"][:, 0].tolist() == [0, 1, 2] * 4 + [0, 1] * 2
    assert steps["next_observations"][:, 0].tolist() == steps["rewards"].tolist() == [1, 2, 3] * 4 + [1, 2] * 2
    assert np.flatnonzero(steps["terminals"]).tolist() == [2, 5]
    assert np.flatnonzero(steps["timeouts"]).tolist() == [8, 11, 13, 15]
    assert set(steps["actions"].tolist()) == {5, 6}
    replay = trainer.replay
    assert replay.size == replay.capacity == 40
    steps = replay.transitions()
    assert (steps["next_observations"] - steps["observations"]).ravel().tolist() == [1] * len(steps["rewards"])
    assert replay.transitions(n_latest=4)["rewards"].tolist() == [1, 2, 1, 2]
    batch = replay.sample(200, seed=1)
    assert_identical(batch, replay.sample(200, seed=1))
    drawn = set(zip(batch["observations"][:, 0], batch["rewards"], batch["discounts"], strict=True))
    assert drawn == {(0, 2, 0.25), (1, 3.5, 0.25), (1, 3.5, 0), (2, 3, 0.5), (2, 3, 0), (1, 2, 0.5)}


def test_a_replay_of_ones_own_resumes_exactly_and_its_rows_move_with_the_capacity(tmp_path):
    settings = {"env": "CartPole-v1", "replay": Noting, "spec": {"priority_exponent": 0.5}}
    with Watcher(output_dir=tmp_path / "whole", **settings) as trainer:
        trainer.run(64)
        trainer.reset(tmp_path / "parts")
        trainer.run(24)
        trainer.reset()
        trainer.run(40)
        assert trainer.settings["replay"] == "Noting(scale=10.0)"
        assert trainer.learner.extras.tolist() == [10] * 8
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    with Watcher(output_dir=tmp_path / "parts", replay_capacity=57, **settings) as trainer:
        assert trainer.replay.state["n_updates"] == 8
        batch = trainer.replay.sample(50, seed=0)
        assert (trainer.replay.state["rewards"][batch["indices"]] == 1).all()
        assert 35 <= trainer.replay.state["rewards"].sum() <= 40


def test_its_state_outlasts_a_datasets_shards_and_a_resume(tmp_path):
    class Offline(Noting):
        add = extend.Replay.add

    settings = {"dataset": SHARDS, "n_resident_shards": 1, "redraw_every_n": 1, "replay": Offline()}
    with Watcher(Numbered, tmp_path, **settings) as trainer:
        trainer.run(24)
        trainer.reset()
        trainer.run(16)
        assert trainer.replay.state["n_updates"] == 5


def test_hindsight_and_a_second_buffer_need_only_the_hooks():
    class Hindsight(extend.Replay):
        """Pays what is seen at the episode's last stored step."""

        def read(self, indices, key):
            start = self.following(indices)
            last, _ = jax.lax.while_loop(lambda at: at[1].any(), lambda at: self.following(at[0]), start)
            return super().read(indices, key)._replace(reward=super().read(last, key).next_observation[:, 0])

    class Mixed(Hindsight):
        """Half of each batch is from a buffer in the state."""

        def initial_state(self):
            return self.read(jnp.zeros(4, int), None)._replace(reward=jnp.full(4, -1.0), is_whole=jnp.ones(4, bool))

        def sample(self, key, n, clock):
            return jax.tree.map(lambda *parts: jnp.concatenate(parts), super().sample(key, n - 4, clock), self.state)

    with Watcher(spec={"default_replay": Hindsight}, replay=Mixed) as trainer:
        trainer.run(24)
        assert trainer.learner.extras.tolist() == [3] * 4 + [-1] * 4
    with pytest.raises(UsageError, match=r"needs a Hindsight\. Make Noting a subclass"):
        Watcher(spec={"default_replay": Hindsight}, replay=Noting)


@pytest.mark.parametrize("make", [small_awr, small_dqn])
def test_the_stock_trainers_learn_from_what_it_draws_and_reads(make):
    class Spoiled(extend.Replay):
        """Only the first step of an episode counts, and nothing follows it."""

        def draw(self, key, n, clock):
            indices, _ = super().draw(key, n, clock)
            return indices, self.read(indices, key).observation[:, 0] == 0

        def read(self, indices, key):
            batch = super().read(indices, key)
            return batch._replace(reward=jnp.where(batch.observation[:, 0] == 0, -7.0, 7.0), discount=0 * batch.reward)

    own = {
        small_awr: {"critic_learning_rate": 0.05, "n_critic_updates": 20},
        small_dqn: {"learning_rate": 0.1, "loss": "huber", "n_step_return": 1, "double": False},
    }[make]
    with make(Counting, replay=Spoiled, gamma=0.5, **own) as trainer:
        trainer.run(480)
        first, second = trainer.policy.value(np.float32([[0], [1]]))
    assert first == pytest.approx(-7, abs=0.5)
    assert second < 0


class Twice(extend.Replay):
    def add(self, rollout):
        return extend.Replay.add(super().add(rollout), rollout)


class Mutating(extend.Replay):
    def add(self, rollout):
        self.n_rounds = 1


class Growing(extend.Replay):
    def add(self, rollout):
        return super().add(rollout).with_state(rollout.reward)


class IndicesAlone(extend.Replay):
    def draw(self, key, n, clock):
        return jnp.arange(n)


@pytest.mark.parametrize(
    ("replay", "message"),
    [
        (Twice, "one call of super"),
        (Mutating, "sets n_rounds in a hook"),
        (Growing, r"must stay as initial_state gave it, \(\), but is float32\[4,2\]"),
        (IndicesAlone, r"must return \(indices, weights\)"),
    ],
)
def test_a_wrong_hook_is_refused(replay, message):
    with pytest.raises(UsageError, match=message), Watcher(replay=replay) as trainer:
        trainer.run(8)


def test_what_would_be_ignored_is_refused():
    class OnPolicy(Watcher):
        def solve(self, problem):
            solution = super().solve(problem)
            return solution._replace(algorithm=extend.Algorithm(*solution.algorithm[:3]), replay=None)

    class Forgetful(Watcher):
        def solve(self, problem):
            return super().solve(problem)._replace(replay=None)

    with pytest.raises(UsageError, match=r"subclass of traxel\.extend\.Replay, but is 'list'"):
        Watcher(replay=list)
    with pytest.raises(UsageError, match="add gets only what is collected, so it would miss the steps of dataset"):
        Watcher(Numbered, replay=Noting, dataset=SHARDS)
    with pytest.raises(UsageError, match=r"OnPolicy has no ReplayAlgorithm.* Set replay_capacity=None"):
        OnPolicy(replay_capacity=50)
    with pytest.raises(UsageError, match="needs a replay buffer"):
        Forgetful()
    with OnPolicy() as trainer, pytest.raises(UsageError, match="OnPolicy has no replay buffer"):
        trainer.replay.sample(1)


def test_a_buffer_without_masks_cannot_go_on_with_them(tmp_path):
    class Offering(Counting):
        def action_masks(self):
            return [True, True]

    with Watcher(output_dir=tmp_path) as trainer:
        trainer.run(8)
    with pytest.raises(UsageError, match=r"observations without masks\. Set action_masks=False again"):
        Watcher(Offering, tmp_path, action_masks=True)
