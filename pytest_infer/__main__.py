"""`python -m pytest_infer`, which is the `pytest-infer` command."""

import sys

from pytest_infer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
