"""`python -m nox` is `noxc`."""

import sys

from nox.cli import main

if __name__ == "__main__":
    sys.exit(main())
