"""`traxel sample`."""

import argparse
import dataclasses
import re
from typing import Any

from traxel.cli.commands.saved_run import SavedRun
from traxel.cli.printing import keeping_stdout_clean, show_json, show_text
from traxel.errors import UsageError
from traxel.supervised.trained.sampling import SampleSettings


def run_sample(flags: argparse.Namespace) -> None:
    names = [field.name for field in dataclasses.fields(SampleSettings)]
    settings = {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}
    with keeping_stdout_clean():
        run = SavedRun(flags)
        if run.is_policy:
            raise UsageError(f"{flags.run} holds a policy. Give the run of a language model.")
        prompt: Any = flags.prompt if run.checkpoint.network_spec["codec"] else _tokens_in(flags.prompt)
        continuation = run.use(lambda model: model.sample(prompt, **settings))
    if flags.json:
        show_json({"prompt": prompt, "continuation": continuation, "step": run.checkpoint.step})
    else:
        whole = prompt + continuation
        show_text(whole if isinstance(whole, str) else " ".join(map(str, whole)))


def _tokens_in(prompt: str) -> list[int]:
    if not re.fullmatch(r"[0-9\s,]*", prompt):
        raise UsageError('This model was trained on bare tokens, not on text. Give numbers: --prompt="3 1 4".')
    return list(map(int, re.findall("[0-9]+", prompt)))
