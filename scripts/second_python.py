"""Prints a Python that resolves another JAX than this one: 3.12 or later if this is 3.11, and else 3.11."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

versions = ["3.12", "3.13", "3.14"] if sys.version_info[:2] == (3, 11) else ["3.11"]
pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
for version in versions:
    for python in filter(None, [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]):
        # A pyenv shim is on the path even where its version is not selected.
        if subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            print(python)
            sys.exit()
sys.exit(
    f"Found no Python {' or '.join(versions)}. Install one, or name it: make test-all SECOND_PYTHON=/path/to/python"
)
