"""Published scores, each with the budget and the environment version that it was measured on."""

from typing import NamedTuple


class Reference(NamedTuple):
    score: float
    source: str
    env_name: str
    budget: str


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
    "awr_lunarlander": Reference(193, AWR, "LunarLander-v2", "1M"),
    "awr_hopper": Reference(2673, AWR, "Hopper-v2", "1M"),
}
