"""Reading the specs of `--infer-remote`."""

import pytest

from pytest_infer import InputError
from pytest_infer.engine.boards import spec


def test_specs():
    texts = ["ssh=me@orin//python=python3.8", "2*ssh=-p 22 orin", "ssh=nano -i key", "popen//id=x"]
    specs = spec.parse(texts)
    assert [each.name for each in specs] == ["orin-1", "orin-2", "nano", "x"]
    assert "BatchMode=yes" in specs[0].command()
    for text in ("orin", "ssh", "ssh=a//popen", "socket=a:1", "ssh=a//pyton=b", "ssh=a//nice=x", "ssh=a//"):
        with pytest.raises(InputError, match="--infer-remote cannot be"):
            spec.parse([text])
