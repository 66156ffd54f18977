"""`traxel inspect`."""

import argparse
from typing import Any

from traxel.cli.printing import show_json, show_table, show_text
from traxel.results.inspection import inspect_run
from traxel.trainer.starting.changes import Change
from traxel.trainer.tracking.curves import LOSS, main_curve


def run_inspect(flags: argparse.Namespace) -> None:
    run = inspect_run(flags.run, flags.step)
    if flags.json:
        show_json(run)
    elif "kind" not in run:
        show_table(_file_rows(run), f"No checkpoint or snapshot in {flags.run} is whole. Restore one from a backup.")
    else:
        sections = (_group_sections if run["kind"] == "group" else _sections)(flags.run, run)
        for index, (title, rows) in enumerate(sections.items()):
            if rows:
                if index:
                    show_text("")
                show_table(rows, title)


def _sections(name: str, run: dict[str, Any]) -> dict[str, list[Any]]:
    return {
        f"{name} holds {_contents(run)}": [
            ("trainer", run["trainer"]),
            ("step", f"{run['step']:,} (epoch {run['epoch']:,})"),
            ("network", run["network"]),
            *(
                (label, f"{best['metric']} {best['value']:.6g} at step {best['step']:,}")
                for label, best in run["best_checkpoints"].items()
            ),
        ],
        "Settings": [item for item in sorted(run["settings"].items()) if item[0] != "trainer"],
        "Changes of settings": [(Change(**change),) for change in run["changes"]],
        f"Weights: {run['n_weights']:,} in all": _array_rows(run["weights"]),
        "Model state": _array_rows(run["model_state"]),
        "Checkpoints and snapshots": _file_rows(run),
        "Metrics, each with its step": _metric_rows(run["metrics"]),
    }


def _contents(run: dict[str, Any]) -> str:
    if run["kind"] == "policy":
        return f"a policy for {run['settings']['env_name'] or 'a dataset'}"
    return "the weights of a trainer of your own" if run["kind"] == "custom" else "a supervised model"


def _group_sections(name: str, group: dict[str, Any]) -> dict[str, list[Any]]:
    rows = [(member, *_member_cells(run)) for member, run in group["members"].items()]
    return {
        f"{name} holds a group of {len(rows):,} runs": [
            ("seeds", f"{group['first_seed']} to {group['first_seed'] + group['n_seeds'] - 1}"),
            *(("sweep", sweep) for sweep in group["sweeps"]),
        ],
        "Runs; inspect one's folder for more": [("run", "step", "latest score", "checkpoints and snapshots"), *rows],
    }


def _member_cells(run: dict[str, Any]) -> tuple[str, str, str]:
    if "problem" in run:
        return "", "", run["problem"]
    health = f"{sum(file['is_whole'] for file in run['files'])} of {len(run['files'])} whole"
    if "kind" not in run:
        return "", "", health
    curves = [(mode, tag) for mode, tags in run["metrics"].items() for tag in tags]
    evaluated = main_curve(curves)
    shown = [evaluated[0]] if evaluated else [curve for curve in curves if curve[1] in ("rl/avg_return", LOSS)]
    scores = [f"{tag} {run['metrics'][mode][tag]['latest']['value']:.4g}" for mode, tag in shown[:1]]
    return f"{run['step']:,}", "".join(scores), health


def _array_rows(arrays: dict[str, Any]) -> list[Any]:
    return [(name, f"{array['dtype']}{array['shape']}") for name, array in arrays.items()]


def _file_rows(run: dict[str, Any]) -> list[Any]:
    return [
        (file["path"], "" if file["step"] is None else f"step {file['step']:,}", file.get("problem", "whole"))
        for file in run["files"]
    ]


def _metric_rows(metrics: dict[str, Any]) -> list[Any]:
    rows = [
        (mode, tag, *(f"{point['value']:.4g} ({point['step']:,})" for point in points.values()))
        for mode, curves in metrics.items()
        for tag, points in curves.items()
    ]
    return rows and [("folder", "tag", "latest", "lowest", "highest"), *rows]
