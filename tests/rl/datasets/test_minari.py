"""Datasets that Minari wrote are read, and those that Traxel writes are read by Minari."""

import contextlib
import json
import shutil

import gymnasium
import h5py
import jax
import minari
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.rl.test_dqn import LEARNING
from tests.support.envs import Counter, Fork
from tests.support.runs import files_of, record_of, replay_of, small_awr, small_dqn, small_ppo
from tests.trainer.test_formats import FORMATS, offline_dqn
from traxel import UsageError, models, rl
from traxel.cli.main import main
from traxel.rl.envs.host.atari import make_atari, register_games
from traxel.trainer.named_arrays import leaves_by_name

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author, a link and more.


def collect(folder, env, choose, n_episodes, data_format="hdf5", record_infos=False, **metadata):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(folder))
        collector = minari.DataCollector(env, data_format=data_format, record_infos=record_infos)
        for episode in range(n_episodes):
            observation, is_over = collector.reset(seed=episode)[0], False
            while not is_over:
                observation, _, *flags, _ = collector.step(choose(observation))
                is_over = any(flags)
        collector.create_dataset("mine-v0", **metadata)
    return folder / "mine-v0"


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """Mostly the worse action in both states."""
    rng = np.random.default_rng(0)
    return collect(tmp_path_factory.mktemp("fork"), Fork(), lambda state: int(state ^ (rng.random() < 0.3)), 60)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_every_transition_arrives_and_a_cut_is_no_termination(tmp_path, data_format):
    env = gymnasium.wrappers.TransformReward(Counter(truncates=True), lambda _: env.unwrapped.count)
    dataset = collect(tmp_path, env, lambda observation: int(observation[0] % 2), 2, data_format)
    with small_dqn(Counter, tmp_path / "run", prefill_dataset=dataset, normalize_observations=True) as trainer:
        trainer.save()
    rows = replay_of(tmp_path / "run")
    assert rows["observation"].tolist() == [[count, seed] for seed in (0, 1) for count in range(4)]
    assert (rows["reward"].tolist(), rows["action"][:, 0].tolist()) == ([0, 1, 2, 3] * 2, [0, 0, 1, 0] * 2)
    assert (rows["back"].tolist(), rows["terminated"].any()) == ([0, 1, 1, 1] * 2, False)
    assert record_of(tmp_path / "run")["model_state"]["normalizer/mean"].tolist() == [1.5, 0.5]


@pytest.mark.slow
def test_offline_learners_beat_the_data_and_cloning_copies_it(fork, tmp_path):
    offline = {"dataset": fork, "replay_capacity": None}
    dqn = {name: value for name, value in LEARNING.items() if name != "exploration_rate"} | offline
    awr = {"gamma": 0.5, "n_actor_updates": 100, "n_critic_updates": 100, "batch_size": 64, "beta": 0.2, "lambda_": 0.5}
    trainers = {
        "dqn": (lambda folder: small_dqn(None, folder, cql_weight=0, **dqn), 800, [1, 0]),
        "cql": (lambda folder: small_dqn(None, folder, cql_weight=50, **dqn), 800, [0, 1]),
        "awr": (
            lambda folder: small_awr(
                None, folder, actor_learning_rate=0.01, critic_learning_rate=0.02, **awr | offline
            ),
            64,
            [0, 0],
        ),
        "cloning": (lambda folder: rl.BehaviorCloning(output_dir=folder, random_seed=0, **offline), 1, [0, 1]),
    }
    for name, (make, n_steps, actions) in trainers.items():
        with make(tmp_path / name) as trainer:
            trainer.run(n_steps)
        assert traxel.load_policy(tmp_path / name)([0, 1]).tolist() == actions, name
        assert not (tmp_path / name / "segments").exists()
    with pytest.raises(UsageError, match="learns no value"):
        traxel.load_policy(tmp_path / "cloning").value(0)


def test_an_offline_run_goes_on_online_but_not_back(fork, tmp_path):
    with small_dqn(Fork, tmp_path, dataset=fork, replay_capacity=300, n_eval_episodes=1) as trainer:
        trainer.run(32)
    assert (trainer.history.modes, trainer.history.latest("train", "training/n_updates")) == (
        ["eval", "train"],
        (32, 8),
    )
    with small_dqn(Fork, tmp_path, prefill_dataset=fork, replay_capacity=300) as trainer:
        trainer.run(16)
    assert trainer.history.latest("train", "training/n_updates") == (48, 12)
    assert trainer.history.latest("train", "training/replay_size")[1] > 120 + 16
    with pytest.raises(UsageError, match="a replay buffer of its own"):
        small_dqn(Fork, tmp_path, dataset=fork, replay_capacity=300)


def test_record_writes_what_minari_reads_and_gymnasium_repeats(tmp_path, capsys):
    with small_ppo("Pendulum-v1", tmp_path / "run", env_kwargs={"g": 3.0}) as trainer:
        trainer.save()
    flags = [f"--to={tmp_path}/my data", "--n_episodes=3", "--max_timestep=70", "--temperature=1"]
    assert main(["record", str(tmp_path / "run"), *flags]) == 0
    dataset = minari.MinariDataset(tmp_path / "my data" / "data")
    assert (dataset.total_episodes, dataset.total_steps, dataset.spec.dataset_id) == (3, 210, "my_data-v0")
    assert f"{np.mean([episode.rewards.sum(dtype=float) for episode in dataset]):.6g}" in capsys.readouterr().out
    episode = dataset[2]
    with dataset.recover_environment() as env:
        env.reset()
        cosine, sine, speed = episode.observations[0]
        env.unwrapped.state = np.array([np.arctan2(sine, cosine), speed])
        observation, reward, *_ = env.step(episode.actions[0])
    np.testing.assert_allclose([*observation, reward], [*episode.observations[1], episode.rewards[0]], atol=1e-4)
    assert (episode.truncations.nonzero()[0].tolist(), np.abs(episode.actions).max()) == ([69], 2)
    with small_awr(None, dataset=tmp_path / "my data", replay_capacity=None, n_eval_episodes=1) as offline:
        assert (offline.settings["env_name"], offline.settings["env_kwargs"]) == ("Pendulum-v1", {"g": 3.0})


@pytest.mark.parametrize("make", [small_ppo, small_dqn])
def test_a_dump_holds_each_step_once_whatever_was_redone(tmp_path, make):
    def episodes(folder):
        return [(e.observations.tolist(), e.actions.tolist()) for e in minari.MinariDataset(folder / "data")]

    with make("CartPole-v1", trajectory_dump_dir=tmp_path / "dump") as trainer:
        trainer.run(96)
        expected = episodes(tmp_path / "dump")
        with pytest.raises(UsageError, match="not this run's"):
            trainer.reset(tmp_path / "run")
        shutil.rmtree(tmp_path / "dump")
        trainer.reset(tmp_path / "run")
        trainer.run(32)
        trainer.train_epoch()
        trainer.reset(tmp_path / "run")
        trainer.run_until(96)
    with make(
        "CartPole-v1", tmp_path / "run", trajectory_dump_dir=tmp_path / "dump", should_save_checkpoints=False
    ) as again:
        assert episodes(tmp_path / "dump") == expected
        again.run_until(96)
    assert episodes(tmp_path / "dump") == expected
    with pytest.raises(UsageError, match="would be lost"):
        make("CartPole-v1", tmp_path / "run")
    assert sum(len(actions) for _, actions in expected) == 96
    assert len(expected) >= sum(n for _, n in trainer.history.get("rl", "rl/n_trajectories")) > 0


def test_somebody_elses_dataset_is_never_overwritten(fork):
    before = files_of(fork)
    with pytest.raises(UsageError, match="Traxel did not write"):
        small_dqn(Fork, trajectory_dump_dir=fork)
    assert files_of(fork) == before


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    with small_ppo(Counter, folder) as trainer:
        trainer.save()
    return traxel.load_policy(folder)


def test_record_replaces_a_dataset_only_on_request(policy, tmp_path):
    policy.record(tmp_path, Counter, n_episodes=3)
    before = files_of(tmp_path)
    with pytest.raises(UsageError, match="overwrite=True"):
        policy.record(tmp_path, Counter, n_episodes=1)
    assert files_of(tmp_path) == before
    policy.record(tmp_path, Counter, n_episodes=1, overwrite=True)
    assert minari.MinariDataset(tmp_path / "data").total_episodes == 1


@pytest.mark.slow
def test_a_dump_replaces_only_a_dataset_that_it_extends(policy, tmp_path):
    dump = tmp_path / "dump"
    with small_ppo(Counter, tmp_path / "run", trajectory_dump_dir=dump) as trainer:
        with small_ppo(Counter, trajectory_dump_dir=dump, random_seed=1) as quicker:
            quicker.run(16)
        before = files_of(dump)
        with pytest.raises(UsageError, match="holds steps that this run's record of play lacks"):
            trainer.run(32)
        (beside,) = tmp_path.glob("dump-*")
        assert (files_of(dump), minari.MinariDataset(beside / "data").total_steps) == (before, 32)
        shutil.rmtree(dump)
        beside.rename(dump)
        trainer.reset(tmp_path / "run")
        trainer.run(16)
        trainer.run(16)
        assert minari.MinariDataset(dump / "data").total_steps == 64
    shutil.rmtree(dump)
    policy.record(dump, Counter, n_episodes=1)
    with pytest.raises(UsageError, match="not this run's"):
        small_ppo(Counter, tmp_path / "run", trajectory_dump_dir=dump)


class Remote(Counter):
    def __init__(self, api_key, url):
        super().__init__()
        assert (api_key, url) == ("sk-hush", "db://me:hush@server")


def test_a_dataset_holds_no_secret_and_asks_for_it_by_name(policy, tmp_path, monkeypatch):
    registered = {"url": "db://me:hush@server"}
    spec = gymnasium.envs.registration.EnvSpec("Remote-v0", f"{__name__}:Remote", kwargs=registered)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    policy.record(tmp_path, spec.id, env_kwargs={"api_key": "sk-hush"}, n_episodes=1)
    assert not any(b"hush" in data for data in files_of(tmp_path).values())
    with pytest.raises(UsageError, match="TRAXEL_SECRET_API_KEY"):
        small_dqn(None, dataset=tmp_path, n_eval_episodes=1)
    with small_dqn(None, dataset=tmp_path, n_eval_episodes=1, env_kwargs={"api_key": "sk-hush"}) as trainer:
        assert trainer.settings["env_name"] == spec.id


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    """Collected at a limit of 5 steps, to be scored at the usual 500."""
    env = gymnasium.make("CartPole-v1", max_episode_steps=5)
    return collect(tmp_path_factory.mktemp("cartpole"), env, lambda _: 0, 2, eval_env="CartPole-v1")


@pytest.mark.slow
def test_a_dataset_is_scored_in_its_evaluation_environment_unless_a_run_began_otherwise(cartpole, tmp_path):
    with small_dqn(None, dataset=cartpole, n_eval_episodes=1) as trainer:
        assert trainer.evaluate()["eval/length_mean/temperature_0.0"] > 5
    with small_dqn("CartPole-v1", tmp_path, dataset=cartpole, env_kwargs={"max_episode_steps": 5}) as old:
        old.run(16)
    with small_dqn(None, tmp_path, dataset=cartpole) as resumed:
        assert resumed.changes == []


def test_other_data_is_noticed_by_a_run_that_is_older_than_fingerprints(tmp_path):
    run, dataset = (shutil.copytree(FORMATS / "1" / name, tmp_path / name) for name in ("dqn_offline", "dataset"))
    with h5py.File(dataset / "data" / "main_data.hdf5", "a") as file:
        file["episode_0/rewards"][0] += 1
    with contextlib.chdir(tmp_path), pytest.raises(UsageError, match="not the one that this run was trained on"):
        offline_dqn(run)


@pytest.mark.parametrize("field", ["entry_point", "additional_wrappers", None])
def test_a_dataset_without_its_spaces_runs_no_code_that_it_names(cartpole, tmp_path, monkeypatch, field):
    data = shutil.copytree(cartpole, tmp_path / "copy") / "data"
    (tmp_path / f"planted_{field}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    metadata, entry_point = json.loads((data / "metadata.json").read_text()), f"planted_{field}:Env"
    planted = {
        "entry_point": entry_point,
        "additional_wrappers": [{"name": "E", "entry_point": entry_point, "kwargs": {}}],
    }
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | ({field: planted[field]} if field else {}))
    del metadata["observation_space"]
    (data / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(UsageError, match="would run code") if field else contextlib.nullcontext():
        small_dqn(None, dataset=data).close()
    assert not (tmp_path / "ran").exists()


class Odd(gymnasium.Env):
    """Has keys that HDF5 cannot take as names, and types that Minari or float32 would change."""

    observation_space = spaces.Dict(
        {
            "arm/angle": spaces.Box(-1, 1, (2,), np.float16),
            "arm_angle": spaces.Box(0, 1, (), bool),
            ".": spaces.Dict({0: spaces.Discrete(3, start=-1, dtype=np.int32), 1: spaces.MultiBinary((2, 1))}),
            "": spaces.Tuple([spaces.MultiDiscrete([2, 3], np.uint8)]),
        }
    )
    action_space = spaces.Box(1e6 + 0.01, 1e6 + 0.1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


@pytest.mark.slow
def test_any_key_and_type_that_is_recorded_reads_back(tmp_path):
    with small_awr(Odd, tmp_path / "run") as trainer:
        trainer.save()
        traxel.load_policy(tmp_path / "run").record(tmp_path / "data", Odd, n_episodes=1, temperature=100)
    theirs = minari.MinariDataset(tmp_path / "data" / "data")
    assert theirs[0].actions[0] in theirs.action_space
    with small_awr(Odd, tmp_path / "again", prefill_dataset=tmp_path / "data") as again:
        again.save()
    rows, env = replay_of(tmp_path / "again"), Odd()
    seen = jax.tree.map(lambda *steps: np.array(steps), env.reset()[0], env.step(None)[0])
    for name, values in leaves_by_name({"observation": seen}).items():
        np.testing.assert_array_equal(rows[name], values)


TINY_CNN = models.NatureCNN((2,), (8,), (8,), 4)


@pytest.mark.slow
def test_minari_recovers_the_very_frames_of_a_recorded_game(tmp_path):
    kwargs = {"max_episode_steps": 6, "frameskip": 3}
    with small_dqn("ALE/Pong-v5", tmp_path / "run", model=TINY_CNN, n_envs=1, env_kwargs=kwargs) as trainer:
        trainer.save()
    traxel.load_policy(tmp_path / "run").record(tmp_path / "pong", n_episodes=1)
    dataset = minari.MinariDataset(tmp_path / "pong" / "data")
    with dataset.recover_environment() as theirs, make_atari("ALE/Pong-v5", **kwargs) as ours:
        steps = [[env.reset(seed=0), *(env.step(2) for _ in range(6))] for env in (theirs, ours)]
    np.testing.assert_array_equal(*([step[0] for step in each] for each in steps))
    assert [step[3] for step in steps[0][1:]] == dataset[0].truncations.tolist() == [False] * 5 + [True]
    with small_dqn(None, dataset=tmp_path / "pong", model=TINY_CNN) as offline:
        assert offline.settings["env_kwargs"] == kwargs


@pytest.mark.slow
@pytest.mark.parametrize("env", [None, "ALE/Pong-v5"])
def test_a_dataset_of_raw_frames_is_scored_on_raw_frames(tmp_path, env):
    register_games()
    dataset = collect(tmp_path, gymnasium.make("ALE/Pong-v5", max_episode_steps=3), lambda _: 0, 1)
    with small_dqn(env, tmp_path / "run", dataset=dataset, model=TINY_CNN, n_eval_episodes=1) as trainer:
        trainer.save()
    policy = traxel.load_policy(tmp_path / "run")
    assert (policy.observation_space.shape, policy.evaluate(n_episodes=1).lengths) == ((210, 160, 3), [3])


def set_metadata(**entries):
    return lambda data: (data / "metadata.json").write_text(
        json.dumps(json.loads((data / "metadata.json").read_text()) | entries)
    )


def set_field(field, values):
    def change(data):
        with h5py.File(data / "main_data.hdf5", "a") as file:
            n = len(file[f"episode_3/{field}"])
            del file[f"episode_3/{field}"]
            file[f"episode_3/{field}"] = values(n)

    return change


@pytest.mark.parametrize(
    ("damage", "env", "message"),
    [
        (
            lambda data: (data / "main_data.hdf5").write_bytes((data / "main_data.hdf5").read_bytes()[:5000]),
            None,
            r"main_data\.hdf5: episode 0 cannot be read",
        ),
        (lambda data: (data / "metadata.json").write_text("{"), None, r"metadata\.json: it cannot be read"),
        (set_metadata(total_steps=0), None, r"metadata\.json: total_steps is 0"),
        (set_metadata(total_steps=999), None, r"metadata\.json: total_steps is 999"),
        (set_field("actions", lambda n: [7] * n), None, r"hdf5: episode 3's actions do not fit Discrete\(2\): 7"),
        (set_field("rewards", lambda n: [np.nan] * n), None, "hdf5: episode 3's rewards do not fit"),
        (set_field("observations", lambda n: [0] * (n - 1)), None, "hdf5: episode 3's observations have"),
        (lambda data: None, "CartPole-v1", r"metadata\.json must have the spaces of the environment. It observes"),
        (shutil.rmtree, None, "There is no dataset"),
    ],
)
def test_a_bad_dataset_is_refused_by_file_and_field(fork, tmp_path, damage, env, message):
    damage(shutil.copytree(fork, tmp_path / "copy") / "data")
    with pytest.raises(UsageError, match=message):
        small_dqn(env, dataset=tmp_path / "copy", replay_capacity=None)
