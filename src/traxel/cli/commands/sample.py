"""`traxel sample`."""

import argparse
import dataclasses
import re
from typing import Any

from traxel.cli.commands.saved_run import SavedRun
from traxel.cli.printing import keeping_stdout_clean, show_json, show_text
from traxel.errors import UsageError
from traxel.settings.checks import local_path
from traxel.supervised.data.text.lines import read_lines
from traxel.supervised.decoding.settings import SampleSettings


def run_sample(flags: argparse.Namespace) -> None:
    names = [field.name for field in dataclasses.fields(SampleSettings)]
    settings = {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}
    with keeping_stdout_clean():
        run = SavedRun(flags)
        if run.is_policy:
            raise UsageError(f"{flags.run} holds a policy. Give the run of a language model or an encoder-decoder.")
        spec, prompts = run.checkpoint.network_spec, _prompts_of(flags)
        if spec.get("pairs") and not (flags.prompt or flags.prompt_file):
            raise UsageError(f"{flags.run} holds an encoder-decoder, which needs a source. Give --prompt.")
        if not spec["codec"]:
            prompts = list(map(_tokens_in, prompts))
        if "end_token" in settings:
            settings["end_token"] = _end_token_in(settings["end_token"], is_text=bool(spec["codec"]))
        outputs = run.use(lambda model: model.sample(prompts, **settings))
    pairs = list(zip(prompts, outputs, strict=True))
    if flags.json:
        results = [{"prompt": prompt, "continuation": output, "step": run.checkpoint.step} for prompt, output in pairs]
        show_json(results if flags.prompt_file else results[0])
        return
    for prompt, output in pairs:
        whole = output if spec.get("pairs") else prompt + output
        text = whole if isinstance(whole, str) else " ".join(map(str, whole))
        show_text(re.sub("[\r\n]", " ", text) if spec.get("pairs") else text)  # Line n stays the answer to line n.


def _prompts_of(flags: argparse.Namespace) -> list[Any]:
    if not flags.prompt_file:
        return [flags.prompt]
    if not (lines := list(read_lines(local_path("--prompt_file", flags.prompt_file), "utf-8"))):
        raise UsageError(f"{flags.prompt_file} is empty. Give each prompt a line in it.")
    return lines


def _end_token_in(text: str, is_text: bool) -> int | str:
    if is_text:
        return "\n" if text == "\\n" else text
    if len(tokens := _tokens_in(text)) != 1:
        raise UsageError(f"--end_token must be one token, but is {text!r}.")
    return tokens[0]


def _tokens_in(prompt: str) -> list[int]:
    if not re.fullmatch(r"[0-9\s,]*", prompt):
        raise UsageError('This model was trained on bare tokens, not on text. Give numbers: --prompt="3 1 4".')
    return list(map(int, re.findall("[0-9]+", prompt)))
