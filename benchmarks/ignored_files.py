"""What files that git ignores, and that no test opens, add to a run with `--infer-against`.

python benchmarks/ignored_files.py [--files 50000] [--rounds 5]
"""

import shutil
import subprocess

from harness import HERE, parser_of, print_parts, row, run_pytest

EXAMPLE = HERE.parent / "example_suite"
TEST = """import pytest
from pytest_infer import Dataset

DATA = Dataset.from_npz("calibration.npz", preprocess=lambda image: image[None].astype("float32") / 255)

@pytest.mark.infer(model="fashion_cnn.onnx", dataset=DATA)
def test_net(infer):
    infer.agreement()
"""


def repository(folder):
    (folder / "logs").mkdir(parents=True)
    shutil.copy(EXAMPLE / "models/fashion_cnn.onnx", folder)
    shutil.copy(EXAMPLE / "data/calibration.npz", folder)
    files = {"test_net.py": TEST, "pytest.ini": "[pytest]\ntestpaths = test_net.py", "logs/README": ""}
    for name, text in {**files, ".gitignore": "/data\n/cache\n*.log\n__pycache__"}.items():
        (folder / name).write_text(text)
    author = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
    for command in (["init", "--initial-branch=main"], ["add", "--all"], [*author, "commit", "-m", "Start"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def added_s(title, name_of):
    def part(folder, arguments):
        full, empty = sides = [repository(folder / name / "project") for name in ("full", "empty")]
        for file in (full / name_of(number) for number in range(arguments.files)):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("x")
        for state in ("cold", "warm"):
            times_s = []
            for _ in range(arguments.rounds):
                for side in (full, empty) if state == "cold" else ():
                    shutil.rmtree(side / "cache", ignore_errors=True)
                times_s.append(
                    [run_pytest(side, "--infer-against=main", plugins=["infer"]) for side in sides]
                )
            yield row(f"{title}, {state} cache (s)", *zip(*times_s, strict=True), "+1", difference=True)

    return part


PARTS = {
    "folder": added_s("in an ignored folder", lambda number: f"data/{number % 500}/{number}.jpg"),
    "scattered": added_s("beside a tracked file", lambda number: f"logs/{number}.log"),
}

if __name__ == "__main__":
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=5)
    print_parts(PARTS, parser.parse_args())
