"""`python -m anybatch` is the `anybatch` command."""

import sys

from anybatch._cli import main

if __name__ == "__main__":
    sys.exit(main())
