"""The metrics that RL trainers share. An algorithm's own are declared beside its maths."""

from traxel.rl.envs.reading import SUCCESS, SUCCESS_RATE
from traxel.trainer.tracking.curves import EVAL, RETURN
from traxel.trainer.tracking.metrics import Metric
from traxel.trainer.tracking.stock_metrics import TIMING

N_TRAJECTORIES = Metric("rl/n_trajectories", "How many training episodes ended in the epoch.", "rl", "sum")
AVG_RETURN = Metric(
    "rl/avg_return",
    "The mean raw return of the training episodes that ended, if any did.",
    "rl",
    headline="episode_return/train",
)
AVG_LENGTH = Metric("rl/avg_length", "The mean length of the training episodes that ended, if any did.", "rl")
STEPS_PER_SECOND = Metric("rl/n_interactions_per_second", "Environment steps per second, learning included.", "rl")
COLLECTION_SECONDS = Metric(
    "timing/trajectory_collection", "The seconds spent playing host environments.", TIMING, "sum"
)
WAITING_SECONDS = Metric(
    "timing/waiting_for_learner", "The seconds that host environments waited for new weights.", TIMING, "sum"
)
OF_COLLECTING = (N_TRAJECTORIES, AVG_RETURN, AVG_LENGTH, STEPS_PER_SECOND, COLLECTION_SECONDS, WAITING_SECONDS)

N_OPTIMIZER_STEPS = Metric("train/n_optimizer_steps", "The updates that were made in the epoch.", reduction="sum")
N_UPDATES = Metric("training/n_updates", "The updates that were made in all.", reduction="last")
GRADIENTS_L2 = Metric(
    "training/gradients_l2", "The gradient's norm before clipping, as a mean over the last round.", reduction="last"
)
REPLAY_SIZE = Metric(
    "training/replay_size", "The observations in the replay buffer of a run that collects.", reduction="last"
)

EVALUATION_SECONDS = Metric("timing/policy_eval", "The seconds that the evaluation took, without compiling.", TIMING)


def info_metric(key: str, reduction: str, mode: str) -> Metric:
    """Declares a key of `info`, in 'rl' or 'eval'."""
    episodes = "the episodes at the lowest temperature" if mode == EVAL else "the training episodes that ended"
    if key == SUCCESS:
        return Metric(f"env/{SUCCESS_RATE}", f"The share of {episodes} whose {reduction} is_success was true.", mode)
    return Metric(f"env/{key}", f"The {reduction} of an episode's {key} in info, as a mean over {episodes}.", mode)


def video_at(temperature: object) -> Metric:
    description = f"With eval_video_steps, a video of an episode at temperature {temperature}."
    return Metric(f"eval/episode/temperature_{temperature}", description, EVAL)


def scores_at(temperature: object, is_lowest: bool = False) -> list[Metric]:
    """Declares what an evaluation measures at one temperature."""
    at = f"at temperature {temperature}"
    others = {
        "raw_reward_std": f"The standard deviation of the raw returns {at}.",
        "processed_reward_mean": f"The mean return {at}, after clip_rewards.",
        "processed_reward_std": f"The standard deviation of the returns {at}, after clip_rewards.",
        "length_mean": f"The mean length of an episode {at}.",
        "n_cut_episodes": f"How many episodes {at} were cut short by max_timestep_eval.",
    }
    raw = f"The mean return {at}, as the environment and its wrappers gave it."
    headline, spread = (
        ("episode_return/eval", f"eval/raw_reward_std/temperature_{temperature}") if is_lowest else (None, None)
    )
    return [
        Metric(f"{RETURN}{temperature}", raw, EVAL, must_be_finite=True, headline=headline, spread=spread),
        *(Metric(f"eval/{name}/temperature_{temperature}", text, EVAL) for name, text in others.items()),
    ]
