"""Names the curves that evaluation writes, and finds the one that a user means."""

from collections.abc import Mapping, Sequence

from traxel.errors import UsageError, suggest
from traxel.trainer.tracking.history import History

Curve = tuple[str, str]
"""A folder and a tag."""
Scores = Mapping[Curve, float]

EVAL = "eval"
TRAIN_SAMPLE = "train_sample"
RETURN = "eval/raw_reward_mean/temperature_"
LOSS = "metrics/loss"

_LABELS = {
    "rl/avg_return": "training return",
    "imagined/rl/avg_return": "imagined return",
    f"{RETURN}0.0": "evaluation return",
}


def name_of(curve: Curve) -> str:
    """The tag alone for the folder `eval`, and otherwise with its folder in front."""
    return curve[1] if curve[0] == EVAL else "/".join(curve)


def label_of(curve: Curve) -> str:
    """What a picture calls it."""
    folder, tag = curve
    return _LABELS.get(tag) or (tag if tag.startswith(f"{folder}/") else f"{tag.removeprefix('metrics/')} ({folder})")


def kind_of(folder: str) -> str:
    """Leaves out the task's name, if the folder has one."""
    return folder.rpartition("/")[2]


def is_evaluated(folder: str) -> bool:
    return kind_of(folder) in (EVAL, TRAIN_SAMPLE)


def evaluated_curves(history: History) -> list[Curve]:
    folders = [folder for folder in history.modes if is_evaluated(folder)]
    return [(folder, tag) for folder in folders for tag in history.metrics_for_mode(folder)]


def find_curve(setting: str, name: str, curves: Sequence[Curve]) -> Curve:
    """Takes a whole name, or as many of its parts as tell it from the others. Held-out data goes first."""
    matches = [curve for curve in curves if name_of(curve) == name] or [c for c in curves if _abbreviates(name, c)]
    matches = [curve for curve in matches if kind_of(curve[0]) == EVAL] or matches
    if len(matches) > 1:
        raise UsageError(f"{setting} is {name!r}, which could be {' or '.join(map(name_of, matches))}. Write one.")
    if not matches:
        names = list(map(name_of, curves))
        hint = suggest(str(name), [*names, *(tag.partition("/")[2] for _, tag in curves)])
        hint = hint or " If your own code logs it, name it in the declared_metrics of that callback or trainer."
        raise UsageError(f"{setting} is {name!r}, but this run evaluates {', '.join(names) or 'nothing'}.{hint}")
    return matches[0]


def main_curve(curves: Sequence[Curve]) -> tuple[Curve, bool] | None:
    """Returns the curve that says most about a run, and whether it is best when high. The first task goes first."""
    held_out = [curve for curve in curves if kind_of(curve[0]) == EVAL]
    if returns := [curve for curve in held_out if curve[1].startswith(RETURN)]:
        return min(returns, key=lambda curve: float(curve[1].removeprefix(RETURN))), True
    return next(((curve, False) for tag in (LOSS, "loss") for curve in held_out if curve[1] == tag), None)


def choose_score(highest: str | None, lowest: str | None, curves: Sequence[Curve]) -> tuple[Curve, bool]:
    """Returns the curve that the user names, or else the main one, and whether it is best when high."""
    if highest and lowest:
        raise UsageError("highest and lowest are both set, but one metric is the score. Set one of them to None.")
    if name := highest or lowest:
        return find_curve("highest" if highest else "lowest", name, curves), bool(highest)
    if main := main_curve(curves):
        return main
    raise UsageError(
        "This run evaluates no return or 'loss' to watch. Name a metric as highest or lowest. If your own code logs "
        "it, also name it in the declared_metrics of that callback or trainer."
    )


def _abbreviates(name: str, curve: Curve) -> bool:
    parts = iter("/".join(curve).split("/"))
    return all(part in parts for part in str(name).split("/"))
