"""The child process's entry point. It is run as a file, by an interpreter that may lack this package."""

import importlib.util
import sys
from pathlib import Path


def main() -> None:
    here = Path(__file__).resolve().parent
    # This folder's modules must not shadow the user's, nor pytest's libraries those of this interpreter.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("pytest_infer", here.parent / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from pytest_infer.child.linux import follow_parent

    follow_parent(int(sys.argv[2]))

    from pytest_infer.child.server import serve

    serve(int(sys.argv[1]))


if __name__ == "__main__":
    main()
