"""Says how sets of runs differ, how they scored, and how sure one can be which is better."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from traxel.errors import UsageError
from traxel.output_files import check_replaceable, check_suffix, replacing
from traxel.results.comparison_tables import FORMATS
from traxel.results.curves import RunCurves
from traxel.results.selection import Labelled, environments_of, load_labelled
from traxel.results.statistics import MIN_SEEDS, as_record, interquartile_mean, probability_of_improvement
from traxel.secrets import redact, redact_binding
from traxel.settings import checks
from traxel.settings.checks import PathLike
from traxel.trainer.starting.changes import BESIDE_TRAINING, without_trackers
from traxel.trainer.tracking.curves import Curve, choose_score, main_curve, name_of

Record = dict[str, Any]

_MOST_LABELS_IN_PAIRS = 6
_TRAINING_RETURN = "rl", "rl/avg_return"


def compare_runs(
    runs: PathLike | Sequence[PathLike],
    to: PathLike | None = None,
    *,
    labels: str | Sequence[str] = (),
    highest: str | None = None,
    lowest: str | None = None,
    threshold: float | Mapping[str, float] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns the settings in which runs differ, their scores, and the probability that one beats another.

    The result is plain data, with the keys `metric`, `best_is`, `settings`, `scores`, `improvements` and `notes`.

    Args:
      runs: The folders of runs, groups or studies. Each point of a group is compared with the others.
      to: A file to write it to as well: a .json, .csv or .md.
      labels: A name for each folder, in place of its path. Folders with the same label count as seeds of one thing.
      highest: The metric to compare, if it is best when high. By default it is the evaluation's return or loss.
      lowest: The same for one that is best when low.
      threshold: Also reports the steps and time that it took to reach this score. For several environments, a dict
        of one for each.
      overwrite: Whether to replace an earlier file of that name.
    """
    path = checks.optional(checks.local_path)("to", to)
    if path:
        write = FORMATS[check_suffix("to", path, FORMATS)]
        check_replaceable(path, overwrite=overwrite)
    labelled = load_labelled(runs, labels)
    curve, is_high = _find_metric(labelled, highest, lowest)
    thresholds = _by_environment(threshold, environments_of(labelled))
    scores, notes = [], []
    for environment in environments_of(labelled):
        for label, of_label in labelled.items():
            here = {name: run for name, run in of_label.items() if run.environment == environment}
            scored = {name: _score(run, curve, is_high, thresholds.get(environment)) for name, run in here.items()}
            notes += [f"{name} is left out: it has no {name_of(curve)}." for name in here if not scored[name]]
            kept = [{"run": name, **score} for name, score in scored.items() if score]
            if any(run["final"] is not None for run in kept):
                summary = _sum_up(kept, thresholds.get(environment))
                scores.append({"label": label, "environment": environment, **summary})
    if missing := [label for label in labelled if label not in {score["label"] for score in scores}]:
        raise UsageError(f"{missing[0]} has no finite {name_of(curve)}. Leave it out, or name a metric that it has.")
    comparison = {
        "metric": name_of(curve) if curve != _TRAINING_RETURN else curve[1],
        "best_is": "highest" if is_high else "lowest",
        "settings": _differences(labelled),
        "scores": scores,
        "improvements": list(_improvements(scores, 1 if is_high else -1)),
        "notes": [*notes, *_warnings(scores)],
    }
    if path:
        with replacing(path, overwrite=overwrite) as scratch:
            scratch.write_bytes(write(comparison))
    return comparison


def _find_metric(labelled: Labelled, highest: str | None, lowest: str | None) -> tuple[Curve, bool]:
    """One that every label has goes first."""
    of_labels = [{curve for run in runs.values() for curve in run.curves} for runs in labelled.values()]
    if not (highest or lowest):
        if main := main_curve(sorted(shared := set.intersection(*of_labels))):
            return main
        if _TRAINING_RETURN in shared:
            return _TRAINING_RETURN, True
    return choose_score(highest, lowest, sorted(set.union(*of_labels)))


def _by_environment(threshold: Any, environments: Sequence[str]) -> dict[str, Any]:
    if threshold is None:
        return {}
    if not isinstance(threshold, Mapping):
        return dict.fromkeys(environments, checks.number()("threshold", threshold))
    for name in threshold:
        checks.one_of(environments)("An environment in threshold", name)
    return {name: checks.number()(f"The threshold of {name}", value) for name, value in threshold.items()}


def _score(run: RunCurves, curve: Curve, is_high: bool, threshold: float | None) -> Record | None:
    points, sign = run.history.get(*curve), 1 if is_high else -1
    if not points:
        return None
    finite = [value for _, value in points if math.isfinite(value)]
    score = {"seed": run.settings.get("random_seed"), "step": points[-1][0]}
    score["final"] = points[-1][1] if math.isfinite(points[-1][1]) else None
    score["best"] = (max if is_high else min)(finite, default=None)
    if threshold is not None:
        step = next((step for step, value in points if sign * value >= sign * threshold), None)
        is_timed = step is not None and run.is_timed and curve[0] not in run.phases
        score |= {"steps_to_threshold": step, "seconds_to_threshold": run.seconds_at([step])[0] if is_timed else None}
    return score


def _sum_up(runs: list[Record], threshold: float | None) -> Record:
    finite = [run for run in runs if run["final"] is not None]
    summary: Record = {"n_runs": len(runs), "n_diverged": len(runs) - len(finite)}
    for name in ("final", "best"):
        summary[name] = as_record(interquartile_mean([run[name] for run in finite]))
        summary[name] |= {} if len(finite) > 1 else {"low": None, "high": None}
    if threshold is not None:
        n_reached = sum(run["steps_to_threshold"] is not None for run in runs)
        summary["threshold"] = {"value": threshold, "n_reached": n_reached}
        summary["threshold"] |= {name: _median(runs, f"{name}_to_threshold") for name in ("steps", "seconds")}
    return summary | {"runs": runs}


def _median(runs: list[Record], name: str) -> float | None:
    """A run that never got there counts as the slowest. Leaving it out would favour settings that often fail."""
    median = statistics.median(math.inf if run[name] is None else run[name] for run in runs)
    return median if math.isfinite(median) else None


def _improvements(scores: list[Record], sign: int) -> Iterator[Record]:
    finals: dict[str, dict[str, list[float]]] = {}
    for score in scores:
        finals.setdefault(score["label"], {})[score["environment"]] = [
            -math.inf if run["final"] is None else sign * run["final"] for run in score["runs"]
        ]
    for label, other in _pairs(scores, sign):
        shared = [environment for environment in finals[label] if environment in finals[other]]
        for name, tasks in [*((each, [each]) for each in shared), *([(None, shared)] if len(shared) > 1 else [])]:
            xs, ys = ([finals[side][task] for task in tasks] for side in (label, other))
            found: Record = as_record(probability_of_improvement(xs, ys), "probability")
            if min(map(len, xs + ys)) < MIN_SEEDS:
                found |= {"low": None, "high": None, "verdict": "too few seeds to tell"}
            else:
                found["verdict"] = "better" if found["low"] > 0.5 else "worse" if found["high"] < 0.5 else "unclear"
            yield {"label": label, "over": other, "environment": name, **found}


def _pairs(scores: list[Record], sign: int) -> list[tuple[str, str]]:
    """Of many labels, only the one with the best mean rank meets the others."""
    ranks: dict[str, list[int]] = {score["label"]: [] for score in scores}
    if len(ranks) <= _MOST_LABELS_IN_PAIRS:
        return list(itertools.combinations(ranks, 2))
    for _, here in itertools.groupby(scores, lambda score: score["environment"]):
        for rank, score in enumerate(sorted(here, key=lambda score: -sign * score["final"]["iqm"])):
            ranks[score["label"]].append(rank)
    leader = min(ranks, key=lambda label: statistics.mean(ranks[label]))
    return [(leader, label) for label in ranks if label != leader]


def _warnings(scores: list[Record]) -> Iterator[str]:
    if (fewest := min(score["n_runs"] for score in scores)) < MIN_SEEDS:
        yield (
            f"There are too few seeds to tell: a bootstrap interval takes at least {MIN_SEEDS} runs, and here there "
            f"{'is only 1' if fewest == 1 else f'are only {fewest}'}. Train more with --n_seeds."
        )
    if any(score["n_diverged"] for score in scores):
        yield "Runs whose last score is not finite are left out of the means, and count as the worst in a probability."
    if len(environments := {score["environment"] for score in scores}) > 1 and "" in environments:
        unnamed = next(score["label"] for score in scores if not score["environment"])
        yield f"{unnamed} has no checkpoint that names an environment, so it is not set against runs that have."
    for environment, here in itertools.groupby(scores, lambda score: score["environment"]):
        steps = [run["step"] for score in here for run in score["runs"]]
        if min(steps) < 0.95 * max(steps):  # Whole epochs overshoot one budget by different amounts.
            where = f" on {environment}" if environment else ""
            yield f"The final scores{where} are from different steps, {min(steps):,} to {max(steps):,}."


def _differences(labelled: Labelled) -> dict[str, dict[str, str | None]]:
    """Gives each label's text for the settings that differ between runs on one environment."""
    runs = [(label, run) for label, of_label in labelled.items() for run in of_label.values()]
    with_bindings = all(run.bindings for _, run in runs)
    by_label: dict[str, dict[str, dict[str, None]]] = {}
    by_environment: dict[tuple[str, str], set[str]] = {}
    for label, run in runs:
        for name, text in _settings_of(run, with_bindings).items():
            by_label.setdefault(name, {each: {} for each in labelled})[label][text] = None
            by_environment.setdefault((name, run.environment), set()).add(text)
    names = sorted({name for (name, _), texts in by_environment.items() if len(texts) > 1})
    return {name: {label: " or ".join(texts) or None for label, texts in by_label[name].items()} for name in names}


def _settings_of(run: RunCurves, with_bindings: bool) -> dict[str, str]:
    """Bindings are what the user typed, and reach more. Those of the trainer keep short names, to match another's."""
    texts = {name: repr(redact(value, name)) for name, value in run.settings.items()}
    for name, text in without_trackers(run.bindings)[0].items() if with_bindings else ():
        owner, _, last = name.rpartition(".")
        is_trainers = owner in (run.settings.get("trainer"), "train", "train_rl")
        texts[last if is_trainers else name] = redact_binding(name, text)
    beside = {*BESIDE_TRAINING, "random_seed", "trainer_class"}
    return {name: text for name, text in texts.items() if name.rpartition(".")[2] not in beside}
