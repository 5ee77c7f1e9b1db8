"""Runs the pytest-infer command inside the test's process."""

import contextlib
import io
import re
from dataclasses import dataclass

from pytest_infer.cli.main import main


@dataclass
class Said:
    status: int
    out: str
    err: str

    @property
    def text(self):
        """Both streams, with no line breaks."""
        return re.sub(r"\s+", " ", self.out + self.err)


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    assert "This is a bug" not in err.getvalue(), err.getvalue()
    return Said(status, out.getvalue(), err.getvalue())


def refusal(*arguments):
    """The message of a command that must end in an error."""
    said = command(*arguments)
    assert (said.status, said.out) == (2, ""), said.text
    return said.text
