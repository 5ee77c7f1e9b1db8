"""The child process's entry point. It is run as a file, by an interpreter that may lack this package.

Its arguments are the socket's descriptor, pytest's process id, and the import paths.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _StandardLibraryFinder:
    """Keeps a project's file, such as `tests/logging.py`, from hiding a standard module.

    pytest imports those modules before it adds the project's folders, so they are not hidden from the test.
    """

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # A board's Python may be too old to list them.
        is_standard = name in getattr(sys, "stdlib_module_names", ())
        return PathFinder.find_spec(name, self._paths) if is_standard else None


def import_package(parent_pid: int) -> None:
    """Imports this package from its files, and ties this process's life to its parent's."""
    spec = importlib.util.spec_from_file_location(
        "pytest_infer", Path(__file__).resolve().parents[1] / "__init__.py"
    )
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from pytest_infer.child.linux import follow_parent

    follow_parent(parent_pid)


def main() -> None:
    here = Path(__file__).resolve().parent
    # This folder's modules must not shadow the user's, nor pytest's libraries those of this interpreter.
    own = [entry for entry in sys.path if Path(entry).resolve() != here]
    # This comes before numpy is imported, since the project may bring its own copy of that too.
    sys.path[:] = dict.fromkeys([*sys.argv[3:], *own])
    del sys.argv[3:]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _StandardLibraryFinder(own))
    import_package(int(sys.argv[2]))

    from pytest_infer.child.server import serve

    serve(int(sys.argv[1]))


if __name__ == "__main__":
    main()
