import numpy as np
from gymnasium import spaces

from traxel.extend import Rollout
from traxel.rl.datasets.played import Played, episodes_among
from traxel.rl.networks.distributions import distribution_for
from traxel.rl.replay.transitions import take


def test_a_record_of_play_is_cut_where_rows_are_lost_and_hands_each_row_over_once():
    played = Played(distribution_for(spaces.Discrete(2)), 1)
    seen = np.arange(7, dtype=np.float32)[:, None]
    never = np.zeros((6, 1), bool)
    played.add(Rollout(seen[:-1], np.zeros((6, 1, 1), np.int32), seen[1:], never, never, seen[1:]), 6)
    pieces = [(start, take(played.pieces[0], slice(start, end))) for start, end in [(1, 3), (4, 7)]]
    assert [episode.observation.tolist() for episode in episodes_among(pieces)] == [[1, 2], [4, 5, 6]]
    assert [rows["observation"].tolist() for rows in played.read(0)] == [list(range(7))]
    played.add(Rollout(seen[:-1], np.zeros((6, 1, 1), np.int32), seen[1:], never, never, seen[1:]), 6)
    assert (list(played.read(3)), [len(rows["back"]) for rows in played.read(7)]) == ([], [6])
