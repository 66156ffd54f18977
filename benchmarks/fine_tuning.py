"""Fine-tunes distilgpt2, to see what default saving costs, and whether a run that is killed twice ends the same."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import describe_machine, fingerprint, print_table, whole_process

from traxel.trainer.checkpoint_handler import CheckpointHandler
from traxel.trainer.checkpoints.manager import CheckpointManager
from traxel.trainer.checkpoints.reading import read_checkpoint

sys.path.append(str(Path(__file__).parents[1]))

SHORT = 12  # Updates. Memory peaks in the first few.
# All that the training thread does for saving. At this size it waits for each write.
SAVING = {CheckpointHandler: ["checkpoint", "for_inference"], CheckpointManager: ["save_initial", "start_save", "wait"]}


def train(flags):
    from examples.gpt2 import fine_tune

    seconds = []

    def timed(method):
        def call(*arguments, **options):
            start = time.perf_counter()
            result = method(*arguments, **options)
            seconds.append(time.perf_counter() - start)
            return result

        return call

    for kind, names in SAVING.items():
        for name in names:
            setattr(kind, name, timed(getattr(kind, name)))
    loop = fine_tune(flags.text, flags.train_in, flags.steps, random_seed=0, **json.loads(flags.settings))
    print(json.dumps({"saving": sum(seconds), "losses": loop.history.get("eval", "metrics/loss")}))


def kill_after_a_save(command, folder):
    """Sends SIGKILL a moment after the checkpoint has moved on."""

    def step():
        return read_checkpoint(folder).step if (folder / "model.pkl").exists() else 0

    before = step()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not any(int(path.parent.name) > before for path in folder.glob("checkpoints/[0-9]*/model.pkl")):
            if process.poll() is not None:
                sys.exit("The run ended before it could be killed.")
            time.sleep(0.5)
        time.sleep(4)
        process.kill()
    return step()


def main(flags, temporary):
    def command(name, steps, **settings):
        own = [f"--steps={steps}", f"--train_in={temporary / name}", f"--settings={json.dumps(settings)}"]
        return [sys.executable, __file__, flags.text, *own]

    def row(name, steps, **settings):
        process = whole_process(command(name, steps, **settings))
        seconds, megabytes, output = process.seconds, process.megabytes, process.output
        result = json.loads(output)
        losses = " to ".join(f"{result['losses'][at][1]:.3f}" for at in (0, -1))
        share = f"{result['saving']:.1f} s, {result['saving'] / seconds:.1%}"
        return [name, steps, f"{seconds:.0f} s", share, f"{megabytes:,.0f} MB", losses]

    rows = [row("default saving", flags.steps), row("saving off", SHORT, should_save_checkpoints=False)]
    whole_process(command("whole", SHORT))
    killed = command("killed", SHORT, save_every_steps=SHORT // 4)
    steps = [kill_after_a_save(killed, temporary / "killed") for _ in range(2)]
    megabytes = whole_process(killed).megabytes
    is_same = fingerprint(temporary / "killed") == fingerprint(temporary / "whole")
    print(describe_machine())
    print_table(["Run", "Updates", "Whole process", "Spent on saving", "Peak memory", "Held-out loss"], rows)
    print(f"Killed twice, and resumed from steps {steps} with a peak of {megabytes:,.0f} MB. Identical: {is_same}")
    sys.exit(not is_same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--train_in", help=argparse.SUPPRESS)
    parser.add_argument("--settings", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train(flags) if flags.train_in else main(flags, Path(folder))
