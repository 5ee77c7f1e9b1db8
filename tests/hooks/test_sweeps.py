"""Threads and options as axes."""

import json

import pytest
from repository import Repository

from pytest_infer import InputError
from pytest_infer.hooks import sweep
from pytest_infer.models.model import Model
from pytest_infer.settings import Sources
from pytest_infer.verdicts import renames
from pytest_infer.verdicts.renames import Named, Rename

LEVELS = {"graph_optimization": ["basic", "all"]}


def cases(flags=(), model="net.onnx", **marker):
    plans = sweep.plans(Sources(dict(flags), {}), {"model": model and Model(model), **marker}, set())
    return {name.split("-", 3)[3] if name.count("-") > 2 else "": plan.settings for name, plan in plans}


def test_an_id_names_only_the_axes_that_have_several_values():
    assert list(cases(thread_counts=(2,), options={"spinning": [False]})) == [""]
    assert cases(options={"spinning": [False]})[""].options == {"spinning": False}
    found = cases(thread_counts=(1, 2), options={**LEVELS, "spinning": True})
    assert list(found) == [
        f"t{count}-graph_optimization={level}" for count in (1, 2) for level in ("basic", "all")
    ]
    last = found["t2-graph_optimization=all"]
    assert (last.threads, last.options) == (2, {"graph_optimization": "all", "spinning": True})


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("net.py", {"sizes": [1, 2], "spinning": [1, 2], "words": "a,b"}),
        (None, {"sizes": [1, 2]}),
        ("net.onnx", {"custom_ops": ["a.so", "b.so"], "optimization.disable_specified_optimizers": "A,B"}),
        ("net.onnx", {"dla:gpu_fallback": [True, False]}),
    ],
)
def test_a_list_that_was_one_value_stays_one(model, options):
    assert {name: each.options for name, each in cases(model=model, options=options).items()} == {"": options}


@pytest.mark.parametrize("text", ["true,false", "[true, false]", "true,false,True,"])
def test_a_flag_sweeps_an_option(text):
    found = cases({"options": {"spinning": text}})
    assert {name: each.options["spinning"] for name, each in found.items()} == {
        "spinning=true": True,
        "spinning=false": False,
    }


def test_whole_sets_are_swept_on_any_backend_and_a_flag_beats_them():
    sets = [{}, {"beams": 4}, {"beams": "a b"}, {"beams": "a/b"}]
    names = list(cases(model="net.py", option_sets=sets))
    assert (names[:2], len(names)) == (["default", "beams=4"], 4)
    assert all(name.startswith("beams=a_b_") for name in names[2:])
    assert list(cases({"options": {"beams": 1}}, model="net.py", option_sets=sets)) == [""]


@pytest.mark.parametrize(
    ("options", "said"),
    [({"spinning": []}, "empty list"), ({f"session.{n}": [0, 1] for n in range(40)}, "more than 256")],
)
def test_a_sweep_of_nothing_or_of_too_much_is_refused(options, said):
    with pytest.raises(InputError, match=said):
        cases(options=options)


@pytest.mark.usefixtures("workers_in_full_tier")
def test_limits_select_on_the_new_axes_and_the_charts_follow(clocked, workers):
    clocked.suite.write("net.json", json.dumps({"ms": 1}))
    clocked.suite.test("""
        @pytest.mark.infer(model="net.json", options=[{}, {"cost": 2}])
        @pytest.mark.infer_limits(threads=2, options={"cost": 2}, min_qps=600)
        @pytest.mark.infer_limits(options={"cost": None}, min_qps=900)
        def test_speed(infer):
            infer.benchmark()
    """)
    run = clocked.run(workers, "--infer-threads=1,2", "--infer-report=page.html")
    assert [
        (row["threads"], row.get("options"), row["outcome"], len(row["checks"])) for row in run.results
    ] == [
        (1, {"cost": 2}, "passed", 0),
        (1, None, "passed", 1),
        (2, {"cost": 2}, "failed", 1),
        (2, None, "passed", 1),
    ]
    assert "Throughput against threads" in (clocked.suite.path / "page.html").read_text()


def test_a_case_keeps_its_baseline_when_a_sweep_begins_or_narrows(clocked):
    def verdicts(run):
        paired = ({c["verdict"] for c in row["checks"] if c["metric"] == "qps"} for row in run.results)
        return [each - {"ok"} for each in paired], run.missing

    clocked.models(net=1)
    clocked.save()
    assert verdicts(clocked.check("--infer-threads=1,2", "--infer-save-baseline=base")) == (
        [set(), {"new"}],
        [],
    )
    clocked.models(net=1.2)
    assert verdicts(clocked.check("--infer-threads=2")) == ([{"regressed"}], [])
    assert len(json.loads((clocked.baseline / "results.json").read_text())["results"]) == 2


def test_a_pull_request_that_begins_a_sweep_is_still_compared(suite):
    project = Repository(suite)
    project.branch()
    project.edit("tests/test_net.py", "dataset=DATA", "dataset=DATA, options=[{}, {'cost': 2}]")
    project.edit("src/pkg/network.py", "1.0", "1.2")
    run = project.run()
    assert ([row["outcome"] for row in run.results], run.missing) == (["passed", "failed"], [])


@pytest.mark.parametrize(
    ("sweep", "heir"),
    [
        ([{"graph_optimization": "basic"}, {"graph_optimization": "all"}], 1),
        ([{"beams": 2}, {"beams": 4}], 0),
        ([{"beams": 2}, {}], 1),
    ],
)
def test_the_nearest_case_of_a_new_sweep_is_compared_with_the_case_that_it_replaces(sweep, heir):
    old = Named("t.py::test[cpu-b1]", "net", 1, threads=1)
    cases = [
        Named(f"t.py::test[cpu-b1-o={at}]", "net", 1, (f"o={at}",), 1, each) for at, each in enumerate(sweep)
    ]
    assert renames.find(cases, [old], lambda _: True) == {cases[heir].test: Rename(old.test, by_name=True)}


@pytest.mark.parametrize("judged", [True, False])
def test_runs_narrowed_to_each_value_in_turn_keep_their_own_entries(clocked, judged):
    clocked.models(net=1)
    clocked.save("--infer-threads=1,2")
    clocked.run("--infer-threads=2", "--infer-save-baseline=base", *["--infer-baseline=base"] * judged)
    clocked.models(net=1.2)
    for threads in (1, 2):
        run = clocked.check(f"--infer-threads={threads}")
        assert (run.results[0]["outcome"], run.missing) == ("failed", [])
