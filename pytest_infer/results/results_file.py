"""Reads and writes the one JSON format of reports and baselines. A file is validated as it is read."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from pytest_infer.errors import InputError
from pytest_infer.results import journal, migrate, sample_texts
from pytest_infer.results.run import Origin, Run
from pytest_infer.results.schema import SCHEMA, SHA256, Result
from pytest_infer.storage import json_text
from pytest_infer.storage.text import LFS_POINTER, lfs_pointer

_FIX = "Restore it from version control, or delete it and save again."
_MAX_BYTES = 10**9
_OPTIONAL_TYPES = {
    "missing": list[dict[str, Any]],
    "unused_limits": list[str],
    "used_limits": list[str],
    "unjudged": list[str],
    "incomplete": str | None,
    "skipped": list[dict[str, Any]],
    **dict.fromkeys(("time", "commit", "commit_time"), str | None),
    "edited": bool,
}


def render(run: Run, *, sort_keys: bool = False) -> str:
    """The file's text. A result lists its machine only if that differs from the run's."""
    results, missing = _rows(run.results, run), _rows(run.missing, run)
    document = {
        "schema": SCHEMA,
        "machine": dict(run.machine),
        **run.origin.to_json(),
        "results": results,
    }
    optional = {
        "missing": missing,
        "skipped": [
            {"id": each.id, "outcome": each.outcome, "message": each.message} for each in run.skipped
        ],
        "unused_limits": list(run.unused_limits),
        "used_limits": list(run.used_limits),
        "unjudged": list(run.unjudged),
        "incomplete": run.incomplete,
        sample_texts.KEY: sample_texts.moved_out([*results, *missing]),
    }
    document |= {key: value for key, value in optional.items() if value}
    return json.dumps(document, indent=2, allow_nan=False, sort_keys=sort_keys) + "\n"


def _rows(results: Sequence[Result], run: Run) -> list[dict[str, Any]]:
    rows = [result.to_json() for result in results]
    for row in rows:
        if row.get("machine") == run.machine:
            del row["machine"]
        elif row["source"] in ("imported", "estimated"):
            # Without this, a log that names no machine would be read back with the run's machine.
            row.setdefault("machine", {})
    return rows


def read(path: Path) -> Run:
    """Reads a results file or a journal. A killed run's file gets its results from its journal."""
    if path.suffix == journal.SUFFIX:
        return _recovered(path)
    run = parse(_content(path), path)
    if run.incomplete and not run.results and journal.beside(path).is_file():
        return _recovered(journal.beside(path))
    return run


def _content(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over 1 GB, too large for a results file. Check the path.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _recovered(path: Path) -> Run:
    from msgspec import defstruct

    lines = [_decoded(line, path) for line in journal.whole_lines(_content(path))]
    entry: Any = defstruct("Entry", [("result", dict[str, Any]), ("limits", dict[str, bool])])
    if problem := _mismatch(lines[:1], tuple[dict[str, Any]]) or _mismatch(lines[1:], list[entry]):
        raise InputError(f"{path} is damaged, or is not a journal ({problem}). Run the tests again.")
    return _run(journal.as_document(lines[0], lines[1:]), path, is_journal=True)


def parse(content: bytes | str, path: Path) -> Run:
    return _run(_decoded(content, path), path)


def _decoded(content: bytes | str, path: Path) -> Any:
    if isinstance(content, bytes) and content.startswith(LFS_POINTER):
        raise lfs_pointer(path)
    try:
        # From bytes, json finds a BOM and UTF-16 by itself.
        return json_text.loads(content, parse_constant=_finite, parse_float=_finite, parse_int=_int)
    except ValueError as error:
        raise InputError(f"{path} is damaged: it is not JSON ({error}). {_FIX}") from None


def _run(document: Any, path: Path, *, is_journal: bool = False) -> Run:
    schema = document.get("schema") if isinstance(document, dict) else None
    if type(schema) is not int or schema < 1:
        raise InputError(f"{path} is not a results file: it has no schema number. Check the path. {_FIX}")
    if schema > SCHEMA:
        raise InputError(
            f"{path} has schema {schema}, and this release reads up to {SCHEMA}. Upgrade pytest-infer."
        )
    machine, rows = document.get("machine", {}), document.get("results")
    if problem := _mismatch(machine, dict[str, str]) or _mismatch(rows, list[dict[str, Any]]):
        raise InputError(f"{path} is damaged: its machine or its results are malformed ({problem}). {_FIX}")
    # Each line of a journal holds its own texts.
    texts = None if is_journal else document.get(sample_texts.KEY, {})
    if not is_journal and (problem := _mismatch(texts, dict[str, str])):
        raise InputError(f"{path} is damaged: it has a wrong {sample_texts.KEY!r} ({problem}). {_FIX}")
    results = [
        _result({"machine": machine, **row}, schema, texts, f"{path} is damaged: result {number}")
        for number, row in enumerate(rows, 1)
    ]
    for key, expected in _OPTIONAL_TYPES.items():
        if key in document and (problem := _mismatch(document[key], expected)):
            raise InputError(f"{path} is damaged: it has a wrong {key!r} ({problem}). {_FIX}")
    missing, skipped = (
        [
            _result({"machine": machine, **row}, schema, texts, f"{path} is damaged: {key} entry {number}")
            for number, row in enumerate(document.get(key, ()), 1)
        ]
        for key in ("missing", "skipped")
    )
    return Run(
        migrate.without_secrets(results, rows),
        machine,
        missing=migrate.without_secrets(missing, document.get("missing", ())) or (),
        unused_limits=document.get("unused_limits", ()),
        used_limits=document.get("used_limits", ()),
        unjudged=document.get("unjudged", ()),
        incomplete=document.get("incomplete"),
        skipped=skipped or (),
        origin=Origin(**{each.name: document[each.name] for each in fields(Origin) if each.name in document}),
    )


def _result(row: dict[str, Any], schema: int, texts: dict[str, str] | None, subject: str) -> Result:
    for name, value in {"id": None, **row}.items():
        # Unknown fields pass, because a later release may add some under the same schema number.
        if problem := _mismatch(value, _field_types().get(name, Any)):
            raise InputError(f"{subject} has a wrong {name!r} ({problem}). {_FIX}")
    if texts is not None:
        sample_texts.put_back(row, texts)
    # The result is built from the row, because msgspec's converted copy has floats in place of ints.
    has_values = row.get("better", {}).keys() <= row.get("metrics", {}).keys()
    if not has_values or not _has_usable_timings(result := Result.from_json(migrate.upgraded(row, schema))):
        raise InputError(f"{subject} has a wrong 'metrics' (one is missing or out of range). {_FIX}")
    return result


def _mismatch(value: object, expected: Any) -> str | None:
    """Why the value is not of the expected type, or None if it is."""
    import msgspec

    try:
        msgspec.convert(value, expected)
    except (msgspec.ValidationError, UnicodeError) as error:
        return f"{error!s:.200}"
    return None


@functools.cache
def _field_types() -> dict[str, Any]:
    """The type of each key of a result, narrowed where an annotation allows values that are not valid.

    Result cannot carry these constraints itself, because the child process imports it without msgspec.
    """
    from msgspec import Meta, defstruct

    count: Any = Annotated[int, Meta(gt=0)]
    positive: Any = Annotated[float, Meta(gt=0)]
    packed = [
        (key, str, "") for key in ("right", "formula", "values", "hashes", "answers", "slices", "worst_of")
    ]
    scored_on: Any = defstruct(
        "ScoredOn", [("dataset", str, ""), ("dataset_v1", str, ""), ("samples", count, 1), *packed]
    )
    difference: Any = defstruct("Difference", [("metrics", dict[str, float]), ("counts", dict[str, count])])
    digest: Any = Annotated[str, Meta(pattern=rf"\A{SHA256.pattern}\Z")] | None
    digests = [(role, digest, None) for role in ("model", "source", "reference")]
    scored_by: Any = defstruct(
        "ScoredBy",
        [*digests, ("options", dict[str, Any], {}), ("keep_float", list[str], []), ("calibrator", str, "")],
    )
    rescored: Any = defstruct(
        "Rescored", [("mean", float, 0.0), ("baseline", float, 0.0), ("stays", bool, False), *packed]
    )
    size: Any = Annotated[int, Meta(ge=0)]
    listed: Any = defstruct(
        "Listed",
        [
            *(("kind", str), ("operation", str), ("method", count), ("label", str, "")),
            *((key, list[str], []) for key in ("metrics", "outputs", "series")),
            *(
                ("shapes", list[list[list[size]]], []),
                ("scenario", str, ""),
                ("curve", list[tuple[positive, positive, positive]], []),
                ("qps_over_time", list[tuple[positive, positive]], []),
                ("commit", str, ""),
                ("fingerprint", count, 1),
            ),
        ],
    )
    annotations = get_type_hints(Result)
    return {field.name: annotations[field.name] for field in fields(Result)} | {
        "measurements": list[listed],
        "metrics": dict[str, float],
        **dict.fromkeys(("better", "timed_on", "timed_data"), dict[str, str]),
        "quantiles_ms": dict[str, list[float]],
        "scored_by": dict[str, scored_by],
        "rescored": dict[str, rescored],
        # A result whose outcome is "Passed" would silently drop out of a baseline.
        **dict.fromkeys(("outcome", "source"), Annotated[str, Meta(pattern=r"^[a-z]+\Z")]),
        **dict.fromkeys(("batch", "threads", "attempt"), count | None),
        # The digest becomes a file name, so it must not be able to hold a path.
        "model_sha256": Annotated[str, Meta(pattern=rf"^{SHA256.pattern}\Z")] | None,
        "history": dict[str, list[positive]],
        "scored_on": dict[str, scored_on],
        "differences": dict[str, difference],
    }


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def _int(text: str) -> int:
    _finite(text)
    return int(text)


def _has_usable_timings(result: Result) -> bool:
    timed = ((each.metrics, each.rate_metric) for each in result.comparable_timings.values())
    return all(
        each.get(rate, 0) > 0 and each.get("p99_ms", 1) > 0 and 0 <= each.get("cpu_wait", 0) < 1
        for each, rate in timed
    )
