"""`python -m traxel` is the same program as `traxel`."""

import sys

from traxel.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
