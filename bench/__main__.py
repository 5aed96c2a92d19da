"""`python -m bench`. The work is in `bench.speed`, where fresh processes can import it."""

import sys

from bench.speed import main

if __name__ == "__main__":
    sys.exit(main())
