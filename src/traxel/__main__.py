"""`python -m traxel` is the same program as `traxel`."""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # The working directory may be a run's folder, whose numpy.py must not be taken for NumPy.

    from traxel.cli.main import main

    sys.exit(main())
