"""Kills the `traxel` command at a chosen moment."""

import signal
import subprocess
import sys

_KILLED_AT_A_WRITE = """
import os, signal, sys
from traxel.cli.main import main
from traxel.trainer.storage.backends import LocalStorage

write, seen = LocalStorage.write, []
def write_or_die(self, name, *parts):
    seen.append(self.locate(name))
    if seen.count(sys.argv[1]) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    write(self, name, *parts)
LocalStorage.write = write_or_die
main(sys.argv[3:])
"""


def kill_before_writing(file, nth, *arguments):
    result = subprocess.run([sys.executable, "-c", _KILLED_AT_A_WRITE, file, str(nth), *arguments], capture_output=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
