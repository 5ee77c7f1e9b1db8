"""Made-up results, for the tests of reports."""

import random
from itertools import count, islice, product

from result_rows import changed, result_of

from pytest_infer.results.layers import Layer
from pytest_infer.results.schema import Check

MACHINE = {"system": "Linux", "cpu": "Sample CPU"}
AWKWARD = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "</table></pre></details><b>&amp;",
    "a|b\\|c",
    "``` `x` **y** [z](w) @team #1 :smile:",
    "$\\frac{$ and $x^2$",
    "=1+1",
    "_{{7*7}}",
    "模型-мод-한글",
    "bell\a\x1b[2J\x00\u202e\udc80",
]


def timed(model="net", precision="fp32", batch=4, ms=2.0, top1=0.76, **fields):
    rng = random.Random(ascii([model, precision, batch]))
    quantiles = sorted(ms * (0.9 + rng.lognormvariate(-2.5, 0.7)) for _ in range(101))
    percentiles = {f"p{percent}_ms": quantiles[percent] for percent in (50, 90, 99)}
    result = result_of(
        id=f"test_zoo.py::test_model[{model}-cpu-{precision}-b{batch}]",
        model=model,
        backend="cpu",
        precision=precision,
        batch=batch,
        runtime={"runtime": "1.2.3"},
        metrics={"top1": top1, "qps": batch * 1000 / ms, "mean_ms": ms, **percentiles, "calls": 900},
        better={"top1": "higher"},
        quantiles_ms={"": quantiles},
        checks=[Check(metric="top1", kind="limit", verdict="ok", value=top1, bound="min", limit=0.7)],
    )
    return changed(result, **fields)


def paired(verdict, change):
    ends = {"low": change - 0.02, "high": change + 0.02}
    return Check(metric="qps", kind="paired", verdict=verdict, change=change, **ends, tolerance=0.05, pairs=6)


def regressed(result, change=-0.31):
    message = f"qps regressed: {result.model} changed by {change:+.1%} at batch {result.batch}"
    checks = [*result.checks, paired("regressed", change)]
    return changed(result, outcome="failed", message=message, checks=checks)


def profiled(result, name="conv"):
    layers = [
        Layer(
            name=f"{name}{i}", type="Conv", ms=i / 10, macs=i * 5_000_000, device="cpu", shapes="1x3 -> 1x8"
        )
        for i in range(1, 16)
    ]
    metrics = {"cosine": 0.998, "sqnr_db": 24.5, "max_abs_diff": 0.3}
    counts = {"0.1": 600, "0": 10, "1e-05": 90, "1": 300}
    return changed(
        result,
        layers=[*layers, Layer(name="relu", type="Relu", ms=3.0)],
        differences={f"{name}_out": {"metrics": metrics, "counts": counts}},
    )


def zoo(cases, failing_every=None):
    rng = random.Random(0)
    grid = ((f"net{i}", *each) for i in count() for each in product(["fp32", "int8"], [1, 4, 16]))
    results = []
    for number, (model, precision, batch) in enumerate(islice(grid, cases), 1):
        ms, top1 = (1.0, 0.761) if precision == "fp32" else (0.45, 0.754)
        result = timed(model, precision, batch, ms * batch**0.85, top1)
        result = profiled(result) if batch == 4 else result
        if failing_every and number % failing_every == 0:
            result = regressed(result, -rng.uniform(0.1, 0.4))
        else:
            result.checks.append(paired("ok", rng.uniform(-0.02, 0.02)))
        results.append(result)
    return results


def with_text_everywhere(text):
    """Two cases with this text in every place that holds a user's or a tool's words."""
    return [
        changed(
            regressed(profiled(timed(text, batch=batch), text)),
            id=f"{text}::{text}[{text}-b{batch}]",
            target=text,
            message=f"{text}\n{text}",
            notes=[text],
            fallbacks={text: text},
            runtime={text: text},
            metrics={**timed(batch=batch).metrics, text: 1.5},
            better={text: "higher"},
        )
        for batch in (1, 2)
    ]


def unmeasured():
    return [
        regressed(profiled(timed(source[:3], batch=batch, ms=batch * 7.0, source=source)))
        for source in ("emulated", "estimated", "imported")
        for batch in (1, 2)
    ]


def sparse():
    """Rows that lack what most have."""
    return [
        result_of(id="a.py::test_nothing"),
        result_of(id="a.py::test_crash", outcome="failed"),
        result_of(id="a.py::test_skip", outcome="skipped", message="no such precision"),
        result_of(id="a.py::test_again", outcome="rerun", metrics={"qps": 1.0}),
        result_of(id="a.py::test_again", attempt=2, metrics={"qps": 2.0}),
        result_of(id="a.py::test_score", metrics={"f1": 0.5}, better={"f1": "higher"}),
        result_of(id="a.log", source="imported", metrics={"p50_ms": 3.0, "p90_ms": 4.25}),
        result_of(id="b.log", source="estimated", metrics={"qps": 21.352}),
        result_of(id="a.py::test_zero", batch=1, metrics={"qps": 0, "mean_ms": 0}, quantiles_ms={"": [0, 0]}),
        result_of(id="a.py::test_layer", layers=[Layer(name="", type="", ms=0, macs=5)]),
        result_of(id="a.py::test_equal", differences={"y": {"metrics": {}, "counts": {"0": 4}}}),
    ]
