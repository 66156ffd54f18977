"""`traxel evaluate` and `traxel record`."""

import argparse
import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from traxel.cli.commands.saved_run import SavedRun
from traxel.cli.gin_config import effects
from traxel.cli.gin_config.errors import in_plain_words
from traxel.cli.printing import keeping_stdout_clean, show_json, show_table, show_text
from traxel.cli.terminal import show_errors, show_estimates
from traxel.errors import RunError, TraxelError, UsageError
from traxel.inference.world_models import is_world_model
from traxel.results.groups import Group, estimates_by_point, read_group
from traxel.rl.evaluation.playing import PlaySettings, VideoSettings
from traxel.settings.checks import path_or_url
from traxel.supervised import EvalTask, Inputs
from traxel.supervised.data.described import description_of
from traxel.world_model import TrainedWorldModel
from traxel.world_model.error_table import ErrorTable

_PLAY_FLAGS = [field.name for group in (PlaySettings, VideoSettings) for field in dataclasses.fields(group)]
_DATA_FLAGS = ["config_file", "config"]
_ERRORS = "prediction_errors"


def run_evaluate(flags: argparse.Namespace) -> None:
    place = path_or_url("RUN", flags.run)
    if group := read_group(place):
        _evaluate_group(place, group, flags)
        return
    result = _evaluate(place, flags)
    if flags.json:
        show_json(_as_plain(result))
    elif "returns" in result:
        _show_score(result, flags)
    else:
        rows = [(name, f"{value:.6g}") for name, value in result["metrics"].items()]
        show_table(rows, f"{flags.run} at step {result['step']:,}, on {result['n_examples']:,} examples")
        for name, counts in result["matrices"].items():
            cells = [(str(true), *(f"{count:.9g}" for count in row)) for true, row in enumerate(counts)]
            show_table([("true", *map(str, range(len(cells)))), *cells], f"{name}, with a column for each prediction")
        show_errors(result.get(_ERRORS, ErrorTable()), result["step"])


def run_record(flags: argparse.Namespace) -> None:
    run = SavedRun(flags)
    if not run.is_policy:
        raise UsageError(f"{flags.run} holds a supervised model, which plays no episodes. Give an RL run.")
    _show_score(_play(run, flags) | {"step": run.checkpoint.step}, flags)


def _evaluate(place: Path, flags: argparse.Namespace) -> dict[str, Any]:
    with keeping_stdout_clean():
        run = SavedRun(flags, place)
        kind, others = (
            ("a policy", _DATA_FLAGS) if run.is_policy else ("a supervised model", ["env_name", *_PLAY_FLAGS])
        )
        for name in others:
            if _is_given(getattr(flags, name, None)):
                raise UsageError(f"--{name} would be ignored, because {flags.run} holds {kind}. Leave it out.")
        return (_play(run, flags) if run.is_policy else _measure(run)) | {"step": run.checkpoint.step}


def _evaluate_group(folder: Path, group: Group, flags: argparse.Namespace) -> None:
    """A run that cannot be scored costs no other its score, but the command fails."""
    if flags.video is not None:
        raise UsageError(f"--video records one run, and {folder} holds a group. Give {folder / group.folders()[0]}.")
    results: dict[str, dict[str, Any]] = {}
    failures: dict[str, TraxelError] = {}
    for name in group.folders():
        try:
            results[name] = _evaluate(folder / name, flags)
        except TraxelError as error:
            failures[name] = error
    if not results:
        raise next(iter(failures.values()))
    scores = {name: _scores_in(result) for name, result in results.items()}
    estimates = estimates_by_point(group, scores)
    if flags.json:
        show_json({"members": {name: _as_plain(result) for name, result in results.items()}, "points": estimates})
    else:
        rows = [
            (name, f"{results[name]['step']:,}", metric, f"{value:.6g}")
            for name, metrics in scores.items()
            for metric, value in metrics.items()
        ]
        show_table([("run", "step", "metric", "value"), *rows], f"{len(results):,} runs of {flags.run}")
        show_text("")
        show_estimates(estimates, "Over the seeds")
    if failures:
        listed = "".join(f"\n  {name}: {error}" for name, error in failures.items())
        raise RunError(f"{len(failures)} of the runs could not be scored, and are left out:{listed}")


def _scores_in(result: dict[str, Any]) -> dict[str, float]:
    if "returns" in result:
        return {"mean return": result["mean"]} | _own_numbers(result)
    return result["metrics"] | result.get(_ERRORS, ErrorTable()).scores()


def _as_plain(result: dict[str, Any]) -> dict[str, Any]:
    matrices = {name: counts.tolist() for name, counts in result.get("matrices", {}).items()}
    result = {name: value for name, value in result.items() if name != "matrices"}
    result |= {"metrics": result["metrics"] | matrices} if matrices else {}
    if _ERRORS not in result:
        return result
    return result | {_ERRORS: [row._asdict() | {"ratio": row.ratio} for row in result[_ERRORS]]}


def _is_given(value: Any) -> bool:
    return value is not None and value is not False and value != []


def _play(run: SavedRun, flags: argparse.Namespace) -> dict[str, Any]:
    settings = {name: getattr(flags, name) for name in _PLAY_FLAGS if _is_given(getattr(flags, name, None))}
    if "video" in settings:  # pygame would look for a screen and a sound card, and complain.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    env, configured_kwargs = run.environment()
    if configured_kwargs:
        settings["env_kwargs"] = configured_kwargs | (PlaySettings(env_kwargs=flags.env_kwargs).env_kwargs or {})
    if flags.command == "record":
        score = run.use(lambda policy: policy.record(flags.to, env, **settings))
    else:
        score = run.use(lambda policy: policy.evaluate(env, **settings))
    return score._asdict() | {"temperature": flags.temperature or 0.0, "seed": flags.seed or 0}


def _measure(run: SavedRun) -> dict[str, Any]:
    effects.check_only_for(run.config, ["train.inputs", "train.loss_fn", "train.metrics"])
    with in_plain_words(run.config):
        inputs = run.bound("inputs")
        data = inputs() if callable(inputs) else inputs
    if not isinstance(data, Inputs) or data.eval_data is None:
        raise UsageError(
            "Evaluating needs the run's eval set, and no config gives one. Add --config_file or --config with a "
            "train.inputs that has eval_data; or in Python call traxel.load_model(run).evaluate((inputs, targets))."
        )
    loss_fn, metrics = run.bound("loss_fn"), run.bound("metrics")
    if metrics is None and loss_fn is not None:
        metrics = description_of(data.eval_data).default_metrics(loss_fn)
    arguments = data.eval_data, metrics, data.eval_batch_size or EvalTask.batch_size, data.n_eval_batches
    if not is_world_model(run.checkpoint):
        return run.use(lambda model: model.measure(*arguments)).as_dict()
    model = TrainedWorldModel(run.checkpoint)
    errors = model.prediction_errors(data)
    return model.measure(*arguments).as_dict() | {_ERRORS: errors}


def _own_numbers(result: dict[str, Any]) -> dict[str, float]:
    """Returns what the environment's `info` gave, under the tags that training logs it by."""
    success = {} if result["success_rate"] is None else {"success_rate": result["success_rate"]}
    return {f"env/{key}": value for key, value in {**result["info"], **success}.items()}


def _show_score(result: dict[str, Any], flags: argparse.Namespace) -> None:
    returns, n = result["returns"], len(result["returns"])
    rows = [("mean return", f"{result['mean']:.6g}")]
    if n > 1:
        rows += [
            ("standard error", f"{result['std'] / math.sqrt(n - 1):.3g}"),
            ("standard deviation", f"{result['std']:.3g}"),
            ("range", f"{min(returns):.6g} to {max(returns):.6g}"),
        ]
    rows.append(("mean length", f"{sum(result['lengths']) / n:.6g}"))
    rows += [(name, f"{value:.6g}") for name, value in _own_numbers(result).items()]
    if result.get("n_cut"):
        rows.append(("cut short", f"{result['n_cut']:,} of {n:,}; raise --max_timestep to play them out"))
    rows += [
        (name, path) for name, flag in [("video", "video"), ("dataset", "to")] if (path := getattr(flags, flag, None))
    ]
    episodes = f"{n:,} episode{'s' * (n > 1)} of {result['env_name']}"
    how = f"temperature {result['temperature']:g}, seed {result['seed']}"
    title = f"{flags.run} at step {result['step']:,}: {episodes}, {how}"
    show_table(rows, title)
