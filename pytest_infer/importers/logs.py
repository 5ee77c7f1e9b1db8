"""Turns a vendor tool's log into results, one for each run in it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise
from os import PathLike
from pathlib import Path

from pytest_infer.errors import EngineError, InputError, suggest
from pytest_infer.importers import bytemlperf, kneron, loadgen, log_text, selection
from pytest_infer.importers.mace.log import MaceReader
from pytest_infer.importers.reader import CALLS_PER_S, LogExcerpt, Reader, damaged, failed, new_run, scaled
from pytest_infer.importers.selection import KEYWORDS, ArgumentNames
from pytest_infer.importers.trtexec import exports
from pytest_infer.importers.trtexec.log import TrtexecReader
from pytest_infer.results.metrics import percentile_of
from pytest_infer.results.schema import Result

FORMATS = ("trtexec", "bytemlperf", "mace", "kneron", "loadgen")
MAX_JSON_BYTES = 128_000_000

_READERS: dict[str, type[Reader]] = {
    "trtexec": TrtexecReader,
    "bytemlperf": bytemlperf.ByteMlperfReader,
    "mace": MaceReader,
    "kneron": kneron.KneronReader,
    "loadgen": loadgen.LoadgenReader,
}
_JSON_READERS: dict[str, tuple[re.Pattern[str], Callable[[str], list[Result]]]] = {
    "trtexec": (exports.MARK, exports.read),
    "bytemlperf": (bytemlperf.JSON_MARK, bytemlperf.read_json),
}
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
# A minimum may exceed a mean by this factor, because the tools round and trtexec sums in float32.
_ORDER_SLACK = 1.02


def read(
    path: str | PathLike[str],
    format: str | None = None,
    *,
    batch: int | None = None,
    names: ArgumentNames = KEYWORDS,
) -> list[Result]:
    """Every run in the file, failed ones included. With `batch`, runs at another size are left out."""
    path, batch = Path(path), selection.checked_batch(batch)
    runs = _runs_in(path, _checked_format(format))
    return [_completed(run, batch, names) for run in selection.at_batch(path, runs, runs, batch, names)]


def read_one(
    path: str | PathLike[str],
    format: str | None = None,
    *,
    select: selection.Select = None,
    batch: int | None = None,
) -> Result:
    """The only run, or the one that `select` and `batch` pick. Raises EngineError if that run failed."""
    path, batch = Path(path), selection.checked_batch(batch)
    run = selection.pick(path, _runs_in(path, _checked_format(format)), select, batch)
    if run.outcome == "failed":
        raise EngineError(f"{path} has no result for {run.id}. {run.message}")
    return _completed(run, batch)


def parse(text: str, format: str) -> list[Result]:
    """The runs in what a tool has just printed. If there is none, one failed run quotes the text."""
    format = _checked_format(format) or format
    text = log_text.clean(re.sub(r"\r\n?", "\n", text))
    runs = _read_blocks(iter([text]), [format], "The tool's output")
    if not runs:
        excerpt = LogExcerpt()
        for line in text.splitlines():
            excerpt.add_from_python(line.strip())
        runs = [failed(new_run(format), excerpt.after(f"{format} printed no result. It last said:"))]
    return [_completed(run, None) for run in _named(runs)]


def _checked_format(format: object) -> str | None:
    if format is None:
        return None
    if not isinstance(format, str) or format.lower() not in FORMATS:
        raise InputError(f"format= cannot be {format!r:.60}. {suggest(str(format), FORMATS)}")
    return format.lower()


def _runs_in(path: Path, format: str | None) -> list[Result]:
    blocks = log_text.blocks(path)
    head = next(blocks)
    if not head.strip(" \n" + log_text.OPEN_END) and not (head := next(blocks, "")):
        raise InputError(f"{path} is empty. Save the tool's output with its errors: `> FILE 2>&1`.")
    size = path.stat().st_size if path.is_file() else 0
    if runs := _read_blocks(chain([head], blocks), [format] if format else FORMATS, str(path), size):
        return _named(runs)
    if "\0" in head:
        raise InputError(
            f"{path} is binary data, UTF-32, or UTF-16 with no byte-order mark. Save it as UTF-8."
        )
    found = f"holds no run of {format}" if format else "is not the log of a known tool, or is cut off early"
    raise InputError(
        f"{path} {found}. The known formats are {', '.join(FORMATS)}. For timings that your own script "
        "printed, read them in the test and pass them to infer.record(); docs/logs.md shows how."
    )


def _read_blocks(blocks: Iterator[str], formats: Iterable[str], name: str, size: int = 0) -> list[Result]:
    head, formats = next(blocks), list(formats)
    # A log may open with a line of JSON, such as a job's settings.
    if _JSON_START.match(head) and not any(reader.mark.search(head) for reader in _READERS.values()):
        for format, (mark, read_json) in _JSON_READERS.items():
            if format in formats and mark.search(head):
                try:
                    return read_json(_whole(chain([head], blocks), name, size))
                except (json.JSONDecodeError, RecursionError) as error:
                    raise InputError(
                        f"{name} is cut off or damaged JSON ({error}). Export it again."
                    ) from None
                except ValueError as error:
                    raise InputError(f"{name} is not a usable result of {format}: {error}.") from None
    return _read_text(chain([head], blocks), formats)


def _whole(blocks: Iterator[str], name: str, size: int) -> str:
    held: list[str] = []
    seen = 0
    for block in blocks:
        # A pipe has no size until it is read.
        if max(size, seen := seen + len(block)) > MAX_JSON_BYTES:
            raise InputError(
                f"{name} is over {MAX_JSON_BYTES // 10**6} MB, the limit for JSON. "
                "Export a shorter run, or ingest the tool's text log, which may have any size."
            )
        held.append(block)
    return "\n".join(held).removesuffix(log_text.OPEN_END)


def _read_text(blocks: Iterator[str], formats: list[str]) -> list[Result]:
    """Reads the log once. A tool's reader starts one block before the first text that marks that tool."""
    readers: dict[str, Reader] = {}
    for before, block in pairwise(chain([""], blocks)):
        marks = [(_READERS[each].mark.search(block), each) for each in formats if each not in readers]
        for _, format in sorted((match.start(), each) for match, each in marks if match):
            readers[format] = _READERS[format]()
            _feed(readers[format], before)
        for reader in readers.values():
            _feed(reader, block)
    for reader in readers.values():
        reader.close()
    return [run for reader in readers.values() for run in reader.results]


def _feed(reader: Reader, block: str) -> None:
    for line in log_text.lines(block, reader.line_start):
        reader.take(line)


def _named(runs: list[Result]) -> list[Result]:
    """Checks each run, and numbers those that share a name."""
    totals = Counter(run.id for run in runs)
    seen: Counter[str] = Counter()
    named = []
    for run in map(_checked, runs):
        seen[run.id] += 1
        name = f"{run.id} #{seen[run.id]}" if totals[run.id] > 1 else run.id
        # A result with no machine would inherit the results file's, which is not where the tool ran.
        named.append(replace(run, id=name, machine=run.machine or {"device": "unknown"}))
    return named


def _checked(run: Result) -> Result:
    metrics = run.metrics
    ranks = sorted((parts[1], name) for name in metrics if (parts := percentile_of(name)) and not parts[0])
    for order in (["min_ms", *(name for _, name in ranks), "max_ms"], ["min_ms", "mean_ms", "max_ms"]):
        for low, high in pairwise(name for name in order if name in metrics):
            if metrics[low] > metrics[high] * _ORDER_SLACK:
                return damaged(run, f"{low} is {metrics[low]:g}, and {high} only {metrics[high]:g}")
    for name in ("qps", CALLS_PER_S, "mean_ms", "p99_ms"):
        if metrics.get(name) == 0:
            run.measurements = run.measurements.without([name])
            run.note(f"the tool rounded {'qps' if name == CALLS_PER_S else name} to 0, so it is left out")
    return run


def _completed(run: Result, batch: int | None, names: ArgumentNames = KEYWORDS) -> Result:
    run.batch = run.batch or batch
    if (calls_per_s := run.metrics.get(CALLS_PER_S)) is None:
        return run
    timed = run.timings[""]
    run.measurements = run.measurements.without([CALLS_PER_S])
    if run.batch:
        others = {name: value for name, value in timed.metrics.items() if name != CALLS_PER_S}
        metrics = {"qps": scaled(calls_per_s, run.batch), **others}
        run.measurements = run.measurements.with_timings(replace(timed, metrics=metrics))
    else:
        run.note(
            f"no qps: the log gives {calls_per_s:g} batches a second, and not their size. "
            f"Give it as {names.batch}="
        )
    return run
