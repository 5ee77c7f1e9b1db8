"""trtexec-dla, looking for DLA cores in a folder that a test can fill."""

from pathlib import Path

from pytest_infer.backends.tensorrt.trtexec import TrtexecDlaBackend


class Board(TrtexecDlaBackend):
    device_files = Path("dev")
