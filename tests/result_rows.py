"""Makes results from the keys of their JSON, which is the shortest way to write one down."""

from dataclasses import fields, replace

from pytest_infer.results import json_keys, migrate
from pytest_infer.results.schema import SCHEMA, Result

_FIELDS = {each.name for each in fields(Result)}


def result_of(**keys):
    """A result from its fields, and keys such as `metrics`, `better` and `timed_on`."""
    return changed(Result(id=""), **keys)


def changed(result, **keys):
    """As `dataclasses.replace`, which also takes those keys."""
    result = replace(result, **{name: value for name, value in keys.items() if name in _FIELDS})
    if keys.keys() <= _FIELDS:
        return result
    row = {**result.to_json(), **keys, "measurements": []}
    row["better"] = {name: each for name, each in row.get("better", {}).items() if name in row["metrics"]}
    return replace(result, measurements=json_keys.read(migrate.upgraded(row, SCHEMA)))
