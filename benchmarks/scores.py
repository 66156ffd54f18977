"""Trains shipped configs with the binary, and writes their scores as a table and their curves as a picture.

The same command goes on after an interruption. A result is reused until its config's bindings change.
"""

import argparse
import json
import math
import re
import zlib
from pathlib import Path

import numpy as np
import scoring
from common import describe_machine, run, table, traxel_command
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from references import REFERENCES

import traxel
from traxel.cli import shipped
from traxel.output_files import replacing

WITHOUT_REFERENCE = [
    "dqn_minatar",
    "mlp_digits",
    "mlp_fashion_mnist",
    "cnn_fashion_mnist",
    "transformer_lm_text",
    "transformer_reverse",
]
CLASSIC_CONTROL = ("cartpole", "acrobot", "mountaincar", "pendulum")
N_SEEDS, N_CLASSIC_CONTROL_SEEDS = 3, 20
N_POINTS = 50
N_COLUMNS = 4


def bindings_of(file_name):
    for line in (shipped.folder() / file_name).read_text().splitlines():
        if included := re.fullmatch("include '(.*)'", line):
            yield from bindings_of(included[1])
        elif code := line.partition("#")[0].strip():
            yield code


def results_of(config, flags):
    """The seeds of a classic-control config are trained together, as a group."""
    version = zlib.crc32("\n".join([*bindings_of(f"{config}.gin"), *flags.config]).encode())
    folder, is_group = flags.output_dir / f"{config}-{version:08x}", config.endswith(CLASSIC_CONTROL)
    first, n_seeds = flags.first_seed, flags.n_seeds or (N_CLASSIC_CONTROL_SEEDS if is_group else N_SEEDS)
    if is_group := is_group and n_seeds > 1:
        folder /= f"{n_seeds}_from_{first}"
        run([*traxel_command(config, folder, f"random_seed={first}", *flags.config), f"--n_seeds={n_seeds}"])
    results = []
    for seed in range(first, first + n_seeds):
        if not (path := folder / f"seed_{seed}" / "result.json").exists():
            if not is_group:
                run(traxel_command(config, path.parent, f"random_seed={seed}", *flags.config))
            with replacing(path, overwrite=True) as scratch:
                scratch.write_text(json.dumps(measure(config, path.parent)))
        results.append(json.loads(path.read_text()))
    if config in REFERENCES:
        results[0]["random"] = scoring.random_return(folder / f"seed_{first}")
    return results


def measure(config, folder):
    trained = traxel.inspect_run(folder)
    result = {"steps": trained["step"], "score": scoring.score(config, folder)}
    if env_name := trained["settings"].get("env_name"):
        result |= {"env_name": env_name, "curve": traxel.load_history(folder).get("rl", "rl/avg_return")}
    return result


def row_of(config, results):
    first, scores = results[0], [result["score"] for result in results]
    figures = [f"{figure:.4g}" for figure in (np.mean(scores), min(scores))]
    own = [f"`{config}`", first.get("env_name", ""), f"{first['steps']:,}", len(scores), *figures]
    if config not in REFERENCES:
        return [*own, "", "", "", ""]
    reference, random = REFERENCES[config], first["random"]
    version = "" if reference.env_name == first["env_name"] else f", {reference.env_name.rpartition('-')[2]}"
    published = f"{reference.score:g} ({reference.source}{version}, {reference.budget})"
    solved = np.mean([reference.is_solved_by(score, random) for score in scores])
    return [*own, f"{solved:.0%}", f"{random:.4g}", published, f"{reference.share(np.mean(scores), random):.1%}"]


def draw_curves(results, to):
    n_rows = math.ceil(len(results) / N_COLUMNS)
    figure = Figure(figsize=(3 * N_COLUMNS, 2.2 * n_rows), layout="constrained")
    for index, (config, runs) in enumerate(results.items()):
        axes = figure.add_subplot(n_rows, N_COLUMNS, index + 1, title=config)
        for curve in (np.array(result["curve"]) for result in runs):
            means = [part.mean(axis=0) for part in np.array_split(curve, min(N_POINTS, len(curve)))]
            axes.plot(*np.transpose(means), linewidth=1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.axhline(REFERENCES[config].score, color="black", linestyle="--", linewidth=1)
    figure.supxlabel("environment steps")
    figure.supylabel("training return")
    figure.savefig(to, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=list(REFERENCES), help=f"also {', '.join(WITHOUT_REFERENCE)}")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/scores"))
    parser.add_argument(
        "--n_seeds", type=int, help=f"{N_CLASSIC_CONTROL_SEEDS} for classic control, otherwise {N_SEEDS}"
    )
    parser.add_argument("--first_seed", type=int, default=0, help="tune on seeds other than the reported ones")
    parser.add_argument("--config", action="append", default=[], help="a binding for every run")
    flags = parser.parse_args()
    results = {config: results_of(config, flags) for config in flags.configs}
    header = ["Config", "Environment", "Steps", "Seeds", "Mean", "Worst", "Solved", "Random", "Reference", "Share"]
    text = f"{describe_machine()}\n\n{table(header, [row_of(*item) for item in results.items()])}\n"
    (flags.output_dir / "scores.md").write_text(text)
    if compared := {config: runs for config, runs in results.items() if config in REFERENCES}:
        draw_curves(compared, flags.output_dir / "scores.png")
    print(text)
    for config, runs in results.items():
        print(f"{config}:", ", ".join(f"{result['score']:.4g}" for result in runs))


if __name__ == "__main__":
    main()
