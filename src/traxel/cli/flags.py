"""The commands and their flags."""

import argparse
import ast
import json
from typing import Any, NoReturn

from traxel._version import __version__
from traxel.secrets import redact_text
from traxel.trax_names import trax_hint

_TRAINING_COMMANDS = {
    "train": "train a model on labelled data",
    "train-rl": "train a policy by reinforcement",
}
_MAX_DICT_LENGTH = 10_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        words = message.split() if message.startswith("unrecognized arguments") else []
        hints = "".join(trax_hint(word.partition("=")[0]) for word in words if word.startswith("--"))
        super().error(redact_text(message) + hints)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="traxel", description="Trains JAX models from gin configs. The same command again resumes.")
    parser.add_argument("--version", action="version", version=f"traxel {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, purpose: str) -> argparse.ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        command = commands.add_parser(name, help=purpose, description=description, allow_abbrev=False)
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
        return command

    for name, purpose in _TRAINING_COMMANDS.items():
        _add_training_flags(add_command(name, purpose), name.replace("-", "_"))
    _add_tune_flags(add_command("tune", "search for the best hyperparameters of a config"))
    _add_evaluate_flags(add_command("evaluate", "score a policy in its environment, or a model on its eval set"))
    _add_record_flags(add_command("record", "write a policy's episodes as a Minari dataset"))
    _add_sample_flags(add_command("sample", "let a language model go on from a prompt, or translate one"))
    _add_inspect_flags(add_command("inspect", "show a run's settings, weights, checkpoints and metrics"))
    _add_plot_flags(add_command("plot", "write the learning curves of runs as a picture or as CSV"))
    _add_compare_flags(add_command("compare", "show how runs differ, how they scored, and which is better"))
    _add_export_flags(add_command("export", "write a policy or model in a format that runs without Traxel"))
    add_command("configs", "list the shipped configs")
    return parser


def _add_training_flags(command: argparse.ArgumentParser, entry_point: str) -> None:
    command.add_argument(
        "--output_dir", required=True, metavar="DIR", help="the run's folder; if it holds a run, that resumes"
    )
    _add_config_flags(command, f"{entry_point}.steps=1000")
    _add_import_flag(command)
    group = command.add_argument_group("many runs, each in a folder inside --output_dir")
    group.add_argument("--n_seeds", type=_number_or_text, metavar="N", help="that many seeds, from random_seed on")
    group.add_argument(
        "--sweep", action="append", default=[], metavar="NAME=LIST", help="an axis of a grid; repeatable"
    )
    cluster = command.add_argument_group("many hosts")
    cluster.add_argument("--cluster", action="store_true", help="asks the launcher (Slurm, TPU, MPI) for the rest")
    cluster.add_argument("--coordinator_address", metavar="HOST:PORT", help="where host 0 listens")
    cluster.add_argument("--n_hosts", type=_number_or_text, metavar="N", help="how many processes there are")
    cluster.add_argument("--host_id", type=_number_or_text, metavar="I", help="which of them this is, from 0")


def _add_tune_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--output_dir", required=True, metavar="DIR", help="the study's folder; if it holds a study, that goes on"
    )
    _add_config_flags(command, "train_rl.steps=50000")
    _add_import_flag(command)
    command.add_argument(
        "--search",
        action="append",
        default=[],
        metavar="NAME=RANGE",
        help="log(1e-5, 1e-2), uniform(0, 1), int(1, 8), log_int(8, 512) or a list of choices; repeatable",
    )
    count: dict[str, Any] = {"type": _number_or_text, "metavar": "N"}
    command.add_argument("--n_trials", **count, help="how many settings to try, in all; 30 by default")
    command.add_argument("--n_seeds", **count, help="the seeds that score a trial; 3 by default")
    command.add_argument("--n_final_seeds", **count, help="the fresh seeds that score the best; 5 by default")
    command.add_argument(
        "--prune", action=argparse.BooleanOptionalAction, help="whether to stop poor trials early, as by default"
    )
    _add_score_flags(command)


def _add_score_flags(command: argparse.ArgumentParser) -> None:
    score = command.add_mutually_exclusive_group()
    score.add_argument("--highest", metavar="METRIC", help="the score; by default the evaluation's return or loss")
    score.add_argument("--lowest", metavar="METRIC", help="the same, for one that is best when low")


def _add_config_flags(command: Any, example: str) -> None:
    command.add_argument(
        "--config_file",
        action="append",
        default=[],
        metavar="FILE",
        help="a gin file or a shipped config's name; repeatable; by default the folder's own config.gin",
    )
    command.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="BINDING",
        help=f"a binding such as {example}; repeatable; applied after the files",
    )


def _add_import_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module to import first; one inside the run's folder runs only if you name it; repeatable",
    )


def _add_overwrite_flag(command: Any, result: str) -> None:
    command.add_argument("--overwrite", action="store_true", help=f"replace an earlier {result} of that name")


def _add_run_flags(command: argparse.ArgumentParser, *, needs_network: bool) -> None:
    command.add_argument("run", metavar="RUN", help="a run's folder, a snapshot or a kept checkpoint")
    command.add_argument(
        "--step", type=_number_or_text, default="latest", help="latest (the default), best, or a step that was kept"
    )
    if needs_network:
        command.add_argument(
            "--model", metavar="MODULE:NAME", help="your own network, in place of the export that the run stored"
        )
        _add_import_flag(command)


def _add_evaluate_flags(command: argparse.ArgumentParser) -> None:
    _add_run_flags(command, needs_network=True)
    command.add_argument("--json", action="store_true", help="print JSON in place of a table")
    policy = command.add_argument_group("for a policy")
    _add_play_flags(policy)
    policy.add_argument("--video", metavar="FILE", help="records a video of the first episode, as a .gif or .mp4")
    policy.add_argument("--n_video_episodes", type=_number_or_text, metavar="N", help="records this many")
    _add_overwrite_flag(policy, "video")
    _add_config_flags(command.add_argument_group("for a supervised model"), "train.inputs=@digits")


def _add_record_flags(command: argparse.ArgumentParser) -> None:
    _add_run_flags(command, needs_network=True)
    command.add_argument("--to", required=True, metavar="DIR", help="the dataset's folder")
    _add_overwrite_flag(command, "dataset")
    _add_play_flags(command)


def _add_play_flags(policy: Any) -> None:
    policy.add_argument("--n_episodes", type=_number_or_text, metavar="N", help="10 by default")
    policy.add_argument("--temperature", type=float, metavar="T", help="0, the default, is greedy; 1 is as in training")
    policy.add_argument("--max_timestep", type=_number_or_text, metavar="N", help="cuts an episode at this length")
    policy.add_argument("--seed", type=_number_or_text, help="chooses the episodes and the noise; 0 by default")
    policy.add_argument("--env_name", metavar="ID", help="another environment: a Gymnasium id, or MODULE:CLASS")
    policy.add_argument("--env_kwargs", type=_dict, metavar="DICT", help="its arguments, such as \"{'g': 3.7}\"")
    policy.add_argument(
        "--env_backend", metavar="NAME", help="gymnasium (the default for an id), compiled, ale or auto"
    )


def _add_sample_flags(command: argparse.ArgumentParser) -> None:
    _add_run_flags(command, needs_network=True)
    prompts = command.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", default="", help="text; or numbers, if the model was trained on bare tokens")
    prompts.add_argument("--prompt_file", metavar="FILE", help="a UTF-8 file with a prompt on each line")
    command.add_argument("--n_tokens", type=_number_or_text, metavar="N", help="the most to generate")
    command.add_argument("--end_token", metavar="TOKEN", help="stops there: one token as in a prompt, or \\n")
    command.add_argument(
        "--temperature", type=float, metavar="T", help="0 is greedy, as an encoder-decoder is unless told"
    )
    command.add_argument("--top_k", type=_number_or_text, metavar="K", help="draws only among the K likeliest")
    command.add_argument("--seed", type=_number_or_text, help="chooses the noise; 0 by default")
    command.add_argument("--n_beams", type=_number_or_text, metavar="N", help="beam search, in place of sampling")
    command.add_argument("--length_penalty", type=float, metavar="P", help="of beam search; 1 by default")
    command.add_argument("--batch_size", type=_number_or_text, metavar="N", help="prompts at once; 32 by default")
    command.add_argument("--json", action="store_true", help="print JSON in place of text")


def _add_inspect_flags(command: argparse.ArgumentParser) -> None:
    _add_run_flags(command, needs_network=False)
    command.add_argument("--json", action="store_true", help="print JSON in place of tables")


def _add_labelled_runs(command: argparse.ArgumentParser) -> None:
    command.add_argument("runs", nargs="+", metavar="RUN", help="the folder of a run, a group or a study")
    command.add_argument(
        "--label",
        dest="labels",
        action="append",
        default=[],
        metavar="NAME",
        help="one for each folder, in order; folders with the same label count as seeds of one thing",
    )


def _add_compare_flags(command: argparse.ArgumentParser) -> None:
    _add_labelled_runs(command)
    _add_score_flags(command)
    command.add_argument(
        "--threshold",
        action="append",
        default=[],
        metavar="SCORE",
        help="adds the steps and time to reach it; for several environments, repeat it as ENV=SCORE",
    )
    command.add_argument("--json", action="store_true", help="print JSON in place of tables")
    command.add_argument("--to", metavar="FILE", help="also writes it as a .json, .csv or .md")
    _add_overwrite_flag(command, "file")


def _add_plot_flags(command: argparse.ArgumentParser) -> None:
    _add_labelled_runs(command)
    command.add_argument("--to", required=True, metavar="FILE", help="a .png, .svg, .pdf or .csv")
    _add_overwrite_flag(command, "file")
    command.add_argument(
        "--tag",
        action="append",
        default=[],
        help="a curve such as train/entropy, or a pattern such as 'train/*'; repeatable; by default the scores",
    )
    command.add_argument("--smoothing", type=float, default=0.0, metavar="W", help="from 0 to 1, as in TensorBoard")
    command.add_argument("--x_axis", default="step", metavar="AXIS", help="step (the default), or time spent training")


def _add_export_flags(command: argparse.ArgumentParser) -> None:
    _add_run_flags(command, needs_network=True)
    command.add_argument("--format", help="savedmodel, onnx, stablehlo or safetensors; by default what --to ends in")
    command.add_argument("--to", metavar="PATH", help="by default <run>_<step>.<format> in the working directory")
    _add_overwrite_flag(command, "export")


def _number_or_text(text: str) -> float | str:
    """Lets 1e5 through. The library checks the value, and names the setting if it is wrong."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _dict(text: str) -> Any:
    """Takes Python's spelling, as gin does, and JSON's."""
    if len(text) > _MAX_DICT_LENGTH:
        raise argparse.ArgumentTypeError(f"is longer than {_MAX_DICT_LENGTH:,} characters, the limit")
    for parse in (ast.literal_eval, json.loads):
        try:
            return parse(text)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            continue
    raise argparse.ArgumentTypeError("cannot be read. Write a dict in quotes: \"{'g': 3.7}\"")  # It may hold a secret.
