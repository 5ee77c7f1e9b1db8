"""Starts the other side's pytest. It is run as a file, by an interpreter that may lack this package.

Its arguments are the socket's descriptor, pytest's process id, and the paths to search last.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path


def main() -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = dict.fromkeys(
        [*(entry for entry in sys.path if Path(entry).resolve() != here), *sys.argv[3:]]
    )
    # Both sides run the candidate's plugin, whichever release the other revision or interpreter has.
    runpy.run_path(str(here.parents[1] / "child" / "boot.py"))["import_package"](int(sys.argv[2]))
    import_module("pytest_infer.hooks.comparison.other_side").serve(int(sys.argv[1]))


if __name__ == "__main__":
    main()
