"""Follows docs/quickstart.md in an empty folder, and checks each output against the page's.

SOURCE=WHEEL_OR_GIT_URL python tests/quickstart.py
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/quickstart.md"
_END = "@@ status"
_IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "CI"), ("EMAIL", "ci@example.invalid"))
}


def steps():
    """Each step's shell commands, and the output that the page shows for it."""
    found = []
    for kind, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.M | re.S):
        if kind == "text":
            found[-1][1] = text
        else:
            found.append([text if kind == "sh" else f"cat > {text.split()[1]} <<'END'\n{text}END\n", ""])
    return found


def outputs(folder, commands):
    """Each step's output and exit status. They share one shell, as a reader's do."""
    script = "".join(f'{each}echo "{_END} $?"\n' for each in commands)
    variables = os.environ | _IDENTITY | {"COLUMNS": "100", "GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return [(text, int(status)) for text, status in re.findall(rf"(.*?){_END} (\d+)\n", done.stdout, re.S)]


def skeleton(line):
    """A line without what varies between runs: numbers, their marks, and the widths of columns."""
    return " ".join(re.sub(r"[-+±]?[0-9][0-9.]*[~?]?|[-=_]{3,}", "#", line).split())


def follow(folder, *, install):
    chosen = steps()[0 if install else 1 :]
    for (commands, shown), (output, status) in zip(
        chosen, outputs(folder, [each for each, _ in chosen]), strict=True
    ):
        assert status == int("1 failed" in shown), f"{commands}gave status {status}:\n{output}"
        real = skeleton(output)
        for part in (part for line in shown.splitlines() for part in line.split("...")):
            assert skeleton(part) in real, f"{commands}did not print {part!r}:\n{output}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        follow(scratch, install=True)
    sys.stdout.write("The quickstart works as written.\n")
