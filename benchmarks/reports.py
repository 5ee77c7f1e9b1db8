"""Times each report format on copies of a real run's results: python benchmarks/reports.py results.json"""

from __future__ import annotations

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from pytest_infer.reports import files
from pytest_infer.results import results_file
from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result

SUFFIXES = (".json", ".md", ".csv", ".html", ".pdf", ".bencher.json", ".gab-bigger.json")


def copies(results: list[Result], cases: int) -> list[Result]:
    """Each round of copies is another model."""
    rows = []
    for index in range(cases):
        number, position = divmod(index, len(results))
        result, model = results[position], f"model{number}"
        rows.append(replace(result, id=result.id.replace("[", f"[{model}-"), test=None, model=model))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--cases", type=int, nargs="+", default=[500, 5000])
    arguments = parser.parse_args()
    results, table = results_file.read(arguments.results).results, []
    with tempfile.TemporaryDirectory() as folder:
        for suffix in SUFFIXES:
            path, row = Path(folder, f"report{suffix}"), [suffix]
            files.require_writable(path)
            for cases in arguments.cases:
                rows = copies(results, cases)
                start_s = time.process_time()
                files.write(path, Run(rows, results[0].machine))
                row.append(f"{time.process_time() - start_s:.2f} s, {path.stat().st_size / 1e6:.2f} MB")
            table.append(row)
    print(tabulate(table, ["Format", *(f"{cases} cases" for cases in arguments.cases)], "github"))


if __name__ == "__main__":
    main()
