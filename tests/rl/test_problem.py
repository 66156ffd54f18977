import pytest

from traxel import UsageError, extend, rl


@pytest.mark.parametrize(
    ("pace", "settings", "message"),
    [
        (extend.Pace(13, 2), {}, r"round_size \(13\) does not divide among n_envs \(8\)"),
        (extend.Pace(16, n_trajectories=3), {}, "n_trajectories .* would be ignored"),
        (extend.Pace(16, 0), {}, "n_rounds .* must be a whole number from 1 on"),
        (extend.Pace(16.0), {}, "round_size .* must be a whole number"),
        (extend.Pace(16, 2), {"n_interactions_per_epoch": 64}, r"n_interactions_per_epoch \(64\) would be ignored"),
    ],
)
def test_a_pace_that_cannot_be_kept_is_refused(pace, settings, message):
    class Paced(rl.PPO):
        def solve(self, problem):
            return super().solve(problem)._replace(pace=pace)

    with pytest.raises(UsageError, match=message):
        Paced("CartPole-v1", n_envs=8, n_eval_episodes=0, **settings)
