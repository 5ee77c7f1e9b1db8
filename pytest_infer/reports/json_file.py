"""The results as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from pytest_infer.results import SCHEMA, Result


def render(results: Sequence[Result], machine: Mapping[str, str]) -> str:
    document = {
        "schema": SCHEMA,
        "machine": dict(machine),
        "results": [result.to_json() for result in results],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
