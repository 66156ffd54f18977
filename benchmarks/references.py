"""Published scores, each with the budget and the environment version that it was measured on."""

from typing import NamedTuple


class Reference(NamedTuple):
    score: float
    source: str
    env_name: str
    budget: str

    def share(self, score, random):
        """How far a score has come, on the way from a random policy's to this one."""
        return (score - random) / (self.score - random)

    def is_solved_by(self, score, random):
        return self.share(score, random) >= 0.9


# RL Baselines3 Zoo, benchmark.md: one run, and the mean over its greedy evaluation episodes.
ZOO = "Zoo"
# The logs in xbpeng/awr: test returns, as the mean of 10 runs.
AWR = "AWR's logs"
# gymnax's README: the return of its checkpoint.
GYMNAX = "gymnax"

REFERENCES = {
    "ppo_cartpole": Reference(500, ZOO, "CartPole-v1", "100k"),
    "ppo_acrobot": Reference(-73.5, ZOO, "Acrobot-v1", "1M"),
    "ppo_mountaincar": Reference(-110.4, ZOO, "MountainCar-v0", "1M"),
    "ppo_pendulum": Reference(-172.2, ZOO, "Pendulum-v1", "100k"),
    "ppo_lunarlander": Reference(242.1, ZOO, "LunarLander-v2", "1M"),
    "ppo_hopper": Reference(2410, ZOO, "Hopper-v3", "1M"),
    "ppo_halfcheetah": Reference(5819, ZOO, "HalfCheetah-v3", "1M"),
    "ppo_minatar": Reference(28, GYMNAX, "Breakout-MinAtar", "10M"),
    "dqn_cartpole": Reference(500, ZOO, "CartPole-v1", "50k"),
    "dqn_acrobot": Reference(-76.6, ZOO, "Acrobot-v1", "100k"),
    "dqn_mountaincar": Reference(-100.8, ZOO, "MountainCar-v0", "120k"),
    "sac_pendulum": Reference(-157, ZOO, "Pendulum-v1", "20k"),
    "sac_lunarlander": Reference(260, ZOO, "LunarLanderContinuous-v2", "500k"),
    "sac_hopper": Reference(2326, ZOO, "Hopper-v3", "1M"),
    "td3_pendulum": Reference(-152, ZOO, "Pendulum-v1", "20k"),
    "awr_cartpole": Reference(500, "the most", "CartPole-v1", "any budget"),
    "awr_lunarlander": Reference(193, AWR, "LunarLander-v2", "1M"),
    "awr_hopper": Reference(3458, AWR, "Hopper-v2", "2M"),
}
