"""The code blocks of the release's manual, and its examples, still run."""

import collections
import json
import re
import shlex
import shutil

import pytest

from tests.releases.promises import RELEASE, assert_kept, unlisted
from tests.support import events
from tests.support.runs import REPOSITORY, run_python
from traxel.cli.flags import make_parser

# Each page's commands need the runs of those before it.
SHELL_PAGES = ("README", "using", "offline", "resuming", "scaling", "extending", "models", "world_models")

RUN_COMMANDS = """
import contextlib, io, json, shutil, sys
from traxel.cli.main import main

problems = {}
for name, arguments in json.loads(sys.argv[1]):
    if arguments[:2] == ["plot", "runs/a"]:
        for copy in ("runs/a", "runs/b"):
            shutil.copytree("runs/ppo", copy, dirs_exist_ok=True)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        if main(arguments):
            problems[name] = errors.getvalue()
print(json.dumps(problems))
"""


def blocks_in(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def released(page, language):
    return blocks_in((RELEASE / "manual" / f"{page}.md.txt").read_text(), language)


PAGES = sorted(path.name.removesuffix(".md.txt") for path in RELEASE.glob("manual/*"))
TODAY = [block for path in REPOSITORY.glob("docs/**/*.md") for block in blocks_in(path.read_text(), "python")]


def has_changed(page):
    """tests/test_docs.py runs the Python of today's pages."""
    return any(block not in TODAY for block in released(page, "python"))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if has_changed(page) and unlisted([f"Python of {page}.md"])])
def test_the_python_of_a_page_that_has_since_changed_runs(page, tmp_path):
    assert run_python("\n".join([*released(page, "python"), "print('the end')"]), cwd=tmp_path).endswith("the end")


@pytest.mark.slow
def test_the_line_that_loads_a_trax_checkpoint_runs(tmp_path):
    shutil.copytree(REPOSITORY / "tests" / "supervised" / "trax_runs" / "loop_mlp", tmp_path / "old_run")
    (line,) = released("trax", "py")
    assert run_python(f"import traxel\n{line}print(len(model.weights))", cwd=tmp_path) == "4"


def commands_of(page):
    """Yields the arguments of each `traxel` command, also of one that a launcher starts."""
    for block in released(page, "sh"):
        for line in block.replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True)
            if words and words[-1].startswith("--command="):
                words = shlex.split(words[-1].removeprefix("--command="))
            if "traxel" in words:
                yield words[words.index("traxel") + 1 :]


def name_of(arguments):
    return " ".join(["traxel", *arguments])


def test_every_command_parses():
    assert [page for page in PAGES if released(page, "sh")] == sorted(SHELL_PAGES)
    commands = [arguments for page in SHELL_PAGES for arguments in commands_of(page)]
    assert len(commands) == 23
    problems = {}
    for arguments in commands:
        try:
            make_parser().parse_args(arguments)
        except SystemExit:
            problems[name_of(arguments)] = "is refused"
    assert_kept(problems)


def shortened(commands):
    """Yields each command that one host can run, with bindings added that end it soon."""
    n_starts = collections.Counter()
    for arguments in commands:
        flags = dict(argument.partition("=")[::2] for argument in arguments)
        if {"--cluster", "--coordinator_address"} & flags.keys():
            continue
        n_starts[flags.get("--output_dir")] += 1
        budgets = {"train": "train.steps=2", "train-rl": f"train_rl.n_epochs={1 + n_starts[flags.get('--output_dir')]}"}
        bindings = [budgets[arguments[0]]] if arguments[0] in budgets else []
        if flags.get("--config_file") == "transformer_lm_text":
            bindings.append(f"text_files.paths='{REPOSITORY / 'LICENSE'}'")
        if flags.get("--config_file") == "world_model_cartpole":
            bindings += ["episode_inputs.n_steps=2000", "SerializedModelEvaluation.n_sequences=8"]
        yield name_of(arguments), [*arguments, *(f"--config={binding}" for binding in bindings)]


@pytest.mark.slow
def test_the_commands_the_config_and_the_examples_run(tmp_path):
    (tmp_path / "examples").mkdir()
    for path in RELEASE.glob("examples/*"):
        shutil.copyfile(path, tmp_path / "examples" / path.stem)
    (tmp_path / "mine.gin").write_text("".join(released("configs", "gin")))
    commands = [arguments for page in SHELL_PAGES for arguments in commands_of(page)]
    for config in ("mine", "examples/ppo_catch"):
        commands.append(["train-rl", f"--config_file={config}.gin", f"--output_dir=runs/{config}"])
    printed = run_python(RUN_COMMANDS, json.dumps(list(shortened(commands))), cwd=tmp_path)
    assert_kept(json.loads(printed.splitlines()[-1]))
    for made in ("best.mp4", "curves.png", "curves.csv", "gammas.png", "runs/gammas/PPO.gamma=0.98", "runs/again"):
        assert (tmp_path / made).exists()
    assert {"gin_config", "settings_changes"} <= set(events.read(tmp_path / "runs/ppo/train").Tags()["tensors"])
