"""Logged arrays, in memory and in files, against rows that were worked out by hand."""

import zipfile

import h5py
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support.envs import Fork
from tests.support.runs import assert_same_run, record_of, replay_of, small_dqn
from traxel import UsageError, models, rl
from traxel.cli.main import main
from traxel.rl.datasets.formats import check_dataset, open_dataset, use_masks
from traxel.rl.datasets.played import episodes_in
from traxel.rl.masks import MASK, OBSERVATION
from traxel.rl.spaces import lies_within

FLOATS = spaces.Box(-np.inf, np.inf, ())


def log(**changes):
    """An episode that terminates, one that is cut, and one that the log stops in."""
    columns = {
        "observations": np.float32([10, 11, 20, 21, 22, 30, 31]),
        "actions": np.array([0, 1, 2, 1, 0, 2, 1]),
        "rewards": np.float32([1, 2, 3, 4, 5, 6, 7]),
        "terminals": np.array([0, 1, 0, 0, 0, 0, 0], bool),
        "timeouts": np.array([0, 0, 0, 0, 1, 0, 0], bool),
    }
    return {name: column for name, column in (columns | changes).items() if column is not None}


NEXT = np.float32([11, 12, 21, 22, 23, 31, 32])


def as_list(columns):
    return [{name: column[a:b] for name, column in columns.items()} for a, b in [(0, 2), (2, 5), (5, 7)]]


def with_finals(columns):
    episodes = as_list(columns)
    for episode in episodes:
        episode["observations"] = [*episode["observations"], episode.pop("next_observations")[-1]]
    return episodes


def npz(columns, folder):
    np.savez_compressed(folder / "log.npz", **columns, **{"infos/objects": np.array([{}], object)})
    return folder / "log.npz"


def hdf5(columns, folder):
    with h5py.File(folder / "log.hdf5", "w") as file:
        for name, column in (columns | {"infos/qpos": np.zeros((7, 2)), "metadata/algorithm": "SAC"}).items():
            file[name] = column
    return str(folder / "log.hdf5")


def untidy(columns, folder):
    wide = {name: np.float64(column) for name, column in columns.items() if name != "actions"}
    tall = {name: wide[name][:, None] for name in ("rewards", "terminals", "timeouts")}
    return wide | tall | {"actions": columns["actions"].astype(np.uint8)[:, None]}


FORMS = {
    "dict": lambda columns, folder: columns,
    "lists": lambda columns, folder: {name: column.tolist() for name, column in columns.items()},
    "untidy": untidy,
    "episodes": lambda columns, folder: as_list(columns),
    "npz": npz,
    "loaded": lambda columns, folder: np.load(npz(columns, folder)),
    "hdf5": hdf5,
}


def rows_of(source, *env_spaces):
    dataset = open_dataset(source)
    if env_spaces:
        dataset.adopt_spaces(*env_spaces)
    (rows,) = dataset.read(0)
    assert dataset.shard_sizes == [rows.n_rows]
    return rows


def table_of(rows):
    ends = np.where(rows.terminated, "end", np.where(rows.truncated, "cut", ""))
    columns = rows.observation, rows.action[:, 0], rows.reward, ends, rows.previous_offset
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_without_next_observations_a_terminal_step_is_kept_and_a_cut_one_is_not(form, tmp_path):
    source = FORMS[form](log(), tmp_path)
    assert table_of(rows_of(source)) == [
        *[(10, 0, 0, "", 0), (11, 0, 1, "", 1), (11, 1, 2, "end", 1)],
        *[(20, 0, 0, "", 0), (21, 2, 3, "", 1), (22, 1, 4, "cut", 1)],
        *[(30, 0, 0, "", 0), (31, 2, 6, "cut", 1)],
    ]
    dataset = open_dataset(source)
    assert not dataset.has_terminal_observations
    assert (dataset.observation_space, dataset.action_space) == (FLOATS, spaces.Discrete(3))
    assert dataset.fingerprint() == open_dataset(log()).fingerprint()


@pytest.mark.parametrize("form", [*FORMS.values(), lambda columns, folder: with_finals(columns)])
def test_with_the_last_observations_every_step_is_kept(form, tmp_path):
    source = form(log(next_observations=NEXT), tmp_path)
    assert table_of(rows_of(source)) == [
        *[(10, 0, 0, "", 0), (11, 0, 1, "", 1), (12, 1, 2, "end", 1)],
        *[(20, 0, 0, "", 0), (21, 2, 3, "", 1), (22, 1, 4, "", 1), (23, 0, 5, "cut", 1)],
        *[(30, 0, 0, "", 0), (31, 2, 6, "", 1), (32, 1, 7, "cut", 1)],
    ]
    assert open_dataset(source).has_terminal_observations
    assert open_dataset(source).fingerprint() == open_dataset(log(next_observations=NEXT)).fingerprint()


def test_only_some_episodes_may_have_their_last_observation_and_one_with_no_known_step_goes():
    lone = {"observations": [40.0], "actions": [0], "rewards": [8], "terminals": [False]}
    episodes = [lone, as_list(log())[0], lone, with_finals(log(next_observations=NEXT))[1], lone]
    found = list(episodes_in([rows_of(episodes)]))
    assert [episode.observation.tolist() for episode in found] == [[10, 11, 11], [20, 21, 22, 23]]
    assert not open_dataset(episodes).has_terminal_observations


def test_shuffled_transitions_are_refused_until_each_is_marked_as_cut():
    shuffled = {name: column[[3, 1, 0]] for name, column in log(next_observations=NEXT).items()}
    with pytest.raises(UsageError, match=r"next_observations\[0\] differs from observations\[1\].*For shuffled"):
        open_dataset(shuffled)
    assert table_of(rows_of(shuffled | {"timeouts": np.ones(3)})) == [
        *[(21, 0, 0, "", 0), (22, 1, 4, "cut", 1)],
        *[(11, 0, 0, "", 0), (12, 1, 2, "end", 1)],
        *[(10, 0, 0, "", 0), (11, 0, 1, "cut", 1)],
    ]


def test_the_copy_is_untouched_by_later_changes_and_any_other_value_has_another_fingerprint():
    given = log(next_observations=NEXT.copy())
    checked = check_dataset("dataset", given)
    for column in given.values():
        column[:] = 0
    assert table_of(rows_of(checked)) == table_of(rows_of(log(next_observations=NEXT)))
    others = [log(), *(log(**{name: np.roll(column, 1)}) for name, column in log().items())]
    assert len({open_dataset(each).fingerprint() for each in others}) == 6


def test_what_may_be_a_fault_and_cannot_be_told_is_warned_of(caplog):
    for columns in (log(), log(next_observations=NEXT)):
        open_dataset(columns)
    assert not caplog.text
    open_dataset(log(timeouts=None))
    assert "has neither timeouts nor next_observations" in caplog.text
    open_dataset(log(next_observations=np.roll(log()["observations"], -1)))
    assert "is the next episode's first observation" in caplog.text


def cyclic():
    parts = {}
    parts["again"] = parts
    return parts


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (log(terminals=None, timeouts=None, dones=np.ones(7)), "'dones' where 'terminals' or 'timeouts' is due"),
        (log(timeouts=None, dones=np.ones(7)), "'dones' where 'timeouts' is due"),
        (log(terminals=None, terminations=np.ones(7)), "'terminations' where 'terminals' is due"),
        (log(observations=None, obs=NEXT, rewards=None, reward=NEXT), "'obs' where 'observations'.*'reward' where"),
        (log(timeouts=None, truncations=np.ones(7)), "'truncations' where 'timeouts' is due"),
        (log(next_obs=NEXT), "'next_obs' where 'next_observations' is due"),
        (log(actions=None), "has no actions; it holds observations, rewards"),
        ({}, "it holds nothing"),
        ([], "an empty list"),
        (np.zeros(3), "must be a path, a dict of arrays or a list of episodes"),
        ([(1, 2)], "Episode 0 of dataset is of the type tuple"),
        ([{name: column[0] for name, column in log().items()}], "observations is a single value"),
        ({name: column[:0] for name, column in log().items()}, "has no steps"),
        (log(observations=np.zeros(8)), "observations has 8 rows, and rewards has 7"),
        ([*as_list(log()), log(actions=np.zeros(8))], "Episode 3 of dataset: actions has 8 rows"),
        ([log(observations=np.zeros(9))], "observations has 9 rows"),
        ([*as_list(log()), log()], r"marks an end at step \[1\] of episode 3"),
        (as_list(log(rewards=[0, 0, 0, np.nan, 0, 0, 0])), r"rewards\[1\] of episode 1 holds nan"),
        (with_finals(log(next_observations=[*NEXT[:6], np.inf])), r"observations\[-1\] of episode 2 holds inf"),
        (as_list(log()) + as_list(log(next_observations=NEXT)), "next_observations is missing in episode 0"),
        (log(terminals=np.zeros(7), timeouts=None), "neither terminals nor timeouts marks the end"),
        (log(timeouts=None, next_observations=NEXT), r"next_observations\[4\] differs from observations\[5\]"),
        (log(next_observations=np.zeros((7, 2))), r"next_observations is of the shape \(7, 2\)"),
        (log(terminals=np.zeros(7), timeouts=np.ones(7)), "no step whose outcome is known"),
        (log(terminals=np.full(7, 0.99)), r"terminals\[0\] holds 0.99, where 0 or 1 is due"),
        (log(timeouts=np.full(7, np.nan)), r"timeouts\[0\] holds nan"),
        (log(rewards=[0, 0, np.nan, 0, 0, 0, 0]), r"rewards\[2\] holds nan"),
        (log(observations=np.full((7, 2), 1e300)), r"observations\[0\] holds 1e\+300"),
        (log(rewards=np.zeros((7, 4))), r"rewards has the shape \(7, 4\)"),
        (log(rewards={"a": NEXT}), "rewards has parts"),
        (log(observations=[[1], [1, 2]]), "the rows of observations differ in shape"),
        (log(observations=[{"a": 1}, {"b": 1}]), "differ in their keys"),
        (log(observations=np.zeros((7, 0))), "hold no values"),
        (log(observations=cyclic()), "nests deeper than 16"),
        (log(actions=list("abcdefg")), "actions holds values of the type <U1"),
        (log(observations=np.broadcast_to(0.0, (7, 1 << 40))), "Reading dataset takes"),
        (log(actions=np.arange(7) << 40), "over 10,000 options"),
    ],
)
def test_faulty_arrays_are_refused_by_name(source, message):
    with pytest.raises(UsageError, match=message):
        rows_of(source)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


def test_faulty_files_are_refused_and_nothing_in_them_is_unpickled(tmp_path):
    path = npz(log(observations=np.array([Trap()] * 7)), tmp_path)
    with np.load(path, allow_pickle=True) as loaded:
        for source in (path, loaded):
            with pytest.raises(UsageError, match=r"observations holds Python objects.*'observations/key'"):
                open_dataset(source)
    with pytest.raises(UsageError, match="has been closed"):
        open_dataset(loaded)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UsageError, match=r"log\.npz cannot be read"):
        open_dataset(path)
    with pytest.raises(UsageError, match=r"neither a \.npz file nor HDF5"):
        open_dataset(path.rename(tmp_path / "log.pkl"))


def test_a_file_that_memory_cannot_hold_is_refused_from_its_header(tmp_path):
    small, huge = log(observations=None), (1 << 40, 4)
    with zipfile.ZipFile(npz(small, tmp_path), "a") as archive, archive.open("observations.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": huge})
    with h5py.File(hdf5(small, tmp_path), "a") as file:
        file.create_dataset("observations", huge, np.float32, chunks=(8, 4))
    for name in ("log.npz", "log.hdf5"):
        with pytest.raises(UsageError, match=f"{name} takes 35,184.4 GB"):
            open_dataset(tmp_path / name)


@pytest.mark.parametrize("form", ["nested", "rows", "npz", "hdf5"])
def test_dict_observations_in_every_form(form, tmp_path):
    angle, images = log()["observations"], np.arange(28, dtype=np.uint8).reshape(7, 2, 2)
    flat = log(observations=None) | {"observations/arm/angle": angle, "observations/camera": images}
    source = {
        "nested": log(observations={"arm": {"angle": angle}, "camera": images}),
        "rows": log(observations=[{"arm": {"angle": x}, "camera": y} for x, y in zip(angle, images, strict=True)]),
        "npz": npz(flat, tmp_path),
        "hdf5": hdf5(flat, tmp_path),
    }[form]
    camera = spaces.Box(0, 255, (2, 2), np.uint8)
    assert open_dataset(source).observation_space == spaces.Dict(arm=spaces.Dict(angle=FLOATS), camera=camera)
    seen = rows_of(source).observation
    assert seen["arm"]["angle"].tolist() == [10, 11, 11, 20, 21, 22, 30, 31]
    assert (seen["camera"].dtype, seen["camera"][:, 0, 0].tolist()) == (np.uint8, [0, 4, 4, 8, 12, 16, 20, 24])
    with pytest.raises(UsageError, match="has observations/camera, which is no part"):
        rows_of(source, spaces.Dict({"arm/angle": FLOATS}), spaces.Discrete(3))


@pytest.mark.parametrize(
    ("field", "rows", "space"),
    [
        ("actions", [-1, 1], spaces.Discrete(3, start=-1)),
        ("actions", [3, 2], spaces.Discrete(4)),
        ("actions", [False, False], spaces.Discrete(2)),
        ("actions", [[0, 4], [2, 1]], spaces.MultiDiscrete([3, 5])),
        ("actions", [[True, False], [True, True]], spaces.MultiBinary(2)),
        ("actions", [0.5, -2.0], spaces.Box(-2, 0.5, (1,))),
        ("actions", [[0.5, 3], [-1, 3]], spaces.Box(np.float32([-1, 3]), np.float32([0.5, 3]))),
        ("observations", [15, 2], spaces.Discrete(16)),
        ("observations", [10_000, 2], FLOATS),
        ("observations", [[1, 2], [3, 4]], spaces.Box(-np.inf, np.inf, (2,))),
    ],
)
def test_spaces_follow_from_the_values(field, rows, space):
    columns = {"observations": [0.0, 1], "actions": [0, 1], "rewards": [0, 0], "terminals": [0, 1], field: rows}
    assert getattr(open_dataset(columns), f"{field[:-1]}_space") == space
    assert rows_of(columns).n_rows == 3


def test_an_environments_spaces_are_adopted_and_the_data_is_held_against_them(caplog):
    floats = log(actions=np.float64(log()["actions"]))
    assert rows_of(floats, FLOATS, spaces.Discrete(5)).action[:, 0].tolist() == [0, 0, 1, 0, 2, 1, 0, 2]
    assert rows_of(floats, FLOATS, spaces.Box(0, 4, (1,))).action[:, 0].tolist() == [0, -1, -0.5, 0, 0, -0.5, 0, 0]
    assert not caplog.text
    assert open_dataset(floats).action_space == spaces.Box(0, 2, (1,))
    assert "give them an integer type" in caplog.text
    pair = spaces.Tuple([FLOATS, spaces.Discrete(7)])
    for pairs in ({0: NEXT, 1: np.arange(7)}, list(zip(NEXT, range(7), strict=True))):
        parts = rows_of(log(observations=pairs), pair, spaces.Discrete(3)).observation
        assert parts[1].tolist() == [0, 1, 1, 2, 3, 4, 5, 6]
    for env_spaces, message in [
        ((FLOATS, spaces.Discrete(2)), r"actions do not fit Discrete\(2\): 2 is among them"),
        ((FLOATS, spaces.Box(-1, 1, (1,))), "actions do not fit Box.*2.0 is among them"),
        ((spaces.Box(0, 1, (2,)), spaces.Discrete(3)), r"observations do not fit.*shape \(\) where \(2,\) is due"),
        ((pair, spaces.Discrete(3)), "needs observations/0"),
    ]:
        with pytest.raises(UsageError, match=message):
            rows_of(floats, *env_spaces)


@pytest.mark.parametrize("is_own_key", [False, True])
def test_action_masks_go_with_the_observations(is_own_key):
    def masked(masks):
        own = {"observations": {"x": NEXT, "action_mask": masks}}
        dataset = open_dataset(log(**own if is_own_key else {"action_masks": masks}))
        use_masks(dataset, action_masks=True)
        return dataset

    only_the_taken = np.eye(4)[log()["actions"]]
    dataset = masked(only_the_taken)
    assert dataset.action_space == spaces.Discrete(4)
    assert dataset.observation_space[OBSERVATION] == (spaces.Dict(x=FLOATS) if is_own_key else FLOATS)
    assert (next(dataset.read(0)).observation[MASK] @ [1, 2, 4, 8]).tolist() == [1, 2, 15, 4, 2, 1, 4, 2]
    only_the_taken[5] = [1, 0, 0, 0]
    with pytest.raises(UsageError, match=r"actions\[5\] is forbidden by .*action_masks?\[5\]"):
        next(masked(only_the_taken).read(0))


@pytest.mark.parametrize(
    ("inner", "outer", "is_within"),
    [
        (spaces.Box(-0.1, 0.1), spaces.Box(-0.1, 0.1, dtype=np.float64), True),
        (spaces.Box(-1, 1.5), spaces.Box(-1, 1), False),
        (spaces.Box(-1, 1), spaces.Box(-1, 1, (2,)), False),
        (spaces.Discrete(2), spaces.Discrete(3), True),
        (spaces.Discrete(2), spaces.Discrete(3, start=1), False),
        (spaces.MultiDiscrete([2, 4]), spaces.MultiDiscrete([3, 3]), False),
        (spaces.Dict(a=spaces.Discrete(2)), spaces.Dict(a=spaces.Discrete(3)), True),
        (spaces.Dict(a=spaces.Discrete(2)), spaces.Dict(b=spaces.Discrete(3)), False),
    ],
)
def test_which_actions_lie_within_others(inner, outer, is_within):
    assert lies_within(inner, outer) is is_within


FORK = {
    "observations": [0, 0, 1, 0, 1, 0, 1],
    "actions": [0, 1, 0, 1, 1, 1, 0],
    "rewards": [1, 0, 4, 0, -2, 0, 99],
    "terminals": [1, 0, 1, 0, 1, 0, 0],
    "timeouts": [0, 0, 0, 0, 0, 0, 1],
}
"""Every step of `Fork`. What followed the last is unknown, so its false reward must teach nothing."""


def test_a_run_resumes_on_the_same_values_in_any_form_and_records_none_of_them(tmp_path):
    def train(folder, dataset, steps):
        with small_dqn(None, tmp_path / folder, dataset=dataset) as trainer:
            trainer.run(steps)
        return trainer

    train("whole", FORK, 32)
    assert train("halves", FORK, 16).settings["dataset"].startswith("arrays of 6 steps with fingerprint ")
    with pytest.raises(UsageError, match="dataset differs"):
        train("halves", FORK | {"rewards": [2, *FORK["rewards"][1:]]}, 16)
    train("halves", hdf5(FORK, tmp_path), 16)
    assert_same_run(tmp_path / "whole", tmp_path / "halves", with_history=False)
    assert record_of(tmp_path / "whole")["settings"]["dataset"].startswith("arrays of 6 steps")


def test_what_a_replay_gives_prefills_another(tmp_path):
    with small_dqn(Fork, prefill_dataset=FORK) as first:
        logged = first.replay.transitions()
    assert logged["rewards"].tolist() == [1, 0, 4, 0, -2, 0]
    with small_dqn(Fork, tmp_path, prefill_dataset=logged) as second:
        second.save()
    assert replay_of(tmp_path)["observation"].tolist() == [0, 0, 0, 1, 1, 0, 1, 1, 0, 1]
    small_dqn(Fork, tmp_path, prefill_dataset=FORK).close()
    with pytest.raises(UsageError, match=r"prefill_dataset arrays of 6 steps .* did not fill"):
        small_dqn(Fork, tmp_path, prefill_dataset=FORK | {"rewards": np.zeros(7)})


@pytest.mark.slow
def test_q_learning_on_a_file_from_gin_finds_the_true_values(tmp_path):
    bindings = {
        "train_rl.dataset": repr(str(npz(FORK, tmp_path))),
        "train_rl.trainer_class": "@DQN",
        "train_rl.steps": 4000,
        "train_rl.random_seed": 0,
        "DQN.gamma": 0.5,
        "DQN.cql_weight": 0,
        "DQN.learning_rate": 3e-3,
    }
    flags = [f"--config={name}={value}" for name, value in bindings.items()]
    assert not main(["train-rl", f"--output_dir={tmp_path / 'run'}", *flags])
    policy = traxel.load_policy(tmp_path / "run")
    np.testing.assert_allclose(policy.value(np.array([0, 1])), [2, 4], atol=0.1)
    assert policy.evaluate(Fork, n_episodes=1).mean == 4


@pytest.mark.slow
def test_a_policy_keeps_to_the_logged_range_in_the_real_environment(tmp_path, caplog):
    columns = log(observations=np.zeros((7, 3)), actions=np.linspace(0.5, 1.5, 7))
    settings = {"model": models.MLP((8,)), "n_interactions_per_epoch": 1, "random_seed": 0, "output_dir": tmp_path}
    with rl.BehaviorCloning(dataset=columns, **settings) as trainer:
        trainer.run(1)
    policy = traxel.load_policy(tmp_path)
    with pytest.raises(UsageError, match="has had only a dataset"):
        policy.evaluate()
    policy.record(tmp_path / "played", "Pendulum-v1", n_episodes=1, temperature=5.0)
    torques = 2 * rows_of(tmp_path / "played").action[1:]
    np.testing.assert_allclose([torques.min(), torques.max()], [0.5, 4 / 3], atol=1e-6)
    rl.BehaviorCloning("Pendulum-v1", dataset=columns, **settings).close()
    assert "The action space changed from Box(0.5, 1.3333334" in caplog.text
