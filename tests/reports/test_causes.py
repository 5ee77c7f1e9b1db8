"""A report tells each cause once, with one number and one command."""

import math
import random
import re
import shlex

import pytest
from repository import git

from pytest_infer.reports import causes, history
from pytest_infer.reports.pages import markdown
from pytest_infer.reports.remarks import needs_action
from pytest_infer.reports.terminal import footnotes
from pytest_infer.results import layer_changes
from pytest_infer.results.layers import Layer
from pytest_infer.results.measurement import Timings
from pytest_infer.results.run import Origin, Run
from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import acceptance
from pytest_infer.verdicts.tolerances import Tolerances, with_noise


def slower(change, *where):
    message = f"qps regressed: {change}"
    facts = {"change": change, "passing": with_noise(change), "where": list(where), "pairs": 3}
    return Check(metric="qps", kind="paired", verdict="regressed", message=message, **facts)


LARGER = Check(metric="model_mb", kind="stored", verdict="regressed", change=1, passing="9", message="grew")


def failed(name, *checks, model="net"):
    test, message = f"t.py::t[{name}]", "\n".join(each.message for each in checks)
    row = Result(id=test, test=test, model=model, outcome="failed", checks=list(checks), message=message)
    row.to_accept = acceptance.line_for(row, checks)
    return row


def test_each_command_accepts_its_own_cause_for_all_its_cases_and_nothing_else():
    rows = [
        failed("a", slower(-0.1, "layer x"), LARGER),
        failed("b", slower(-0.2, "layer x", "layer y")),
        failed("c", slower(-0.15)),
        failed("d", slower(-0.12, "post-processing")),
        failed("e", slower(-0.3, "layer x"), model="other"),
    ]
    accepted = {}
    for cause in causes.causes_of(Run(rows)):
        found = acceptance.Acceptances.in_messages("\n".join(shlex.split(cause.lines[-1])))
        accepted[cause.title] = {row.id[-2]: found.of(row.id) for row in rows if found.of(row.id)}
    assert accepted == {
        "net is slower in layer x, layer y: qps -10% to -20%": {
            "a": {"qps": "-10%+noise"},
            "b": {"qps": "-20%+noise"},
            "c": {"qps": "-15%+noise"},
        },
        "net is slower in post-processing: qps -12%": {"d": {"qps": "-12%+noise"}},
        "net is worse in model_mb: model_mb +100%": {"a": {"model_mb": "9"}},
        "other is slower in layer x: qps -30%": {"e": {"qps": "-30%+noise"}},
    }


def test_a_tests_own_error_is_a_cause_beside_its_checks():
    row = failed("a", slower(-0.1))
    row.message = "assert 1 == 2"
    assert [each.verdict for each in causes.causes_of(Run([row]))] == ["REGRESSED", "FAILED"]


def test_only_a_change_that_is_accepted_with_noise_gets_room():
    def share(amount):
        return Tolerances().accepting(acceptance.tolerances_in({"qps": amount})).share_for("qps", None, 0.1)

    assert (share("-20%"), share("-20%+noise")) == pytest.approx((0.25, 0.375))


@pytest.mark.parametrize("seed", range(20))
def test_a_layer_is_named_only_if_it_stands_out_and_explains_the_slowdown(seed):
    chance = random.Random(seed)

    def named(factors, slowdown, load):
        old = [Layer(name=f"n{at}", type="Conv", ms=1 + at % 3) for at in range(30)]
        new = [
            Layer(
                name=each.name,
                type="Conv",
                ms=each.ms * load * factors.get(at, 1) * math.exp(chance.gauss(0, 0.08)),
            )
            for at, each in enumerate(old)
        ]
        return [each.name for each in layer_changes.behind(layer_changes.changes(new, old), slowdown)]

    assert named({4: 3}, 4 / 60, load=1.4) == ["n4"]
    assert named({}, 0.1, load=1.4) == []
    assert named({4: 2}, 0.5, load=1) == []


def test_a_busy_profile_of_few_layers_blames_only_the_new_one():
    old = [Layer(name=name, type="Conv", ms=1) for name in "ab"]
    new = [Layer(name=name, type="Conv", ms=2) for name in "abc"]
    assert [each.name for each in layer_changes.behind(layer_changes.changes(new, old), 0.5)] == ["c"]


def test_a_history_chains_paired_changes_and_draws_no_load():
    def run(number, qps, change=None, base=None):
        checks = [Check(metric="qps", kind="paired", verdict="ok", change=change, pairs=3)] if base else []
        row = Result(id="t.py::t", checks=checks, baseline_commit=base)
        row.add(Timings(operation="benchmark", timed_on="1", metrics={"qps": qps}))
        return Run([row], origin=Origin(commit=f"c{number}", time=f"2026-01-0{number}"))

    runs = [run(1, 100), run(2, 60, 0.0, "c1"), run(3, 140, -0.1, "c2"), run(4, 50, -0.1, "c2"), run(5, 70)]
    (track,) = history.tracks(history.with_history(runs))
    assert [[round(each.value) for each in part] for part in track.stretches] == [[100, 100, 90, 90], [70]]
    (track,) = history.tracks(history.with_history(runs[2:4]))
    assert [round(each.value) for each in track.values] == [140, 140]


def test_an_interrupted_run_lists_no_limits():
    run = Run([], unused_limits=["min_top1 on test_late"], incomplete="It was stopped.")
    assert "test_late" not in markdown.render(run) + "".join(footnotes.render(run, 80))


def test_a_note_needs_action_if_it_says_what_to_do():
    assert needs_action("timings had not settled; raise --infer-max-duration")
    assert needs_action("no paired check was made. To get one, make it a Service")
    assert not needs_action("not paired: the model, options and interpreter are the baseline's")


@pytest.mark.full_tier
def test_a_sweep_that_got_slower_has_one_cause_and_one_command(suite, monkeypatch):
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "CI")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "ci@example.invalid")
    net = "import time\nload = lambda case: case.precision and (lambda x: time.sleep({}) or x)"
    suite.write("net.py", net.format(0.002))
    suite.write(".gitignore", "last-report.json\nstd*\nrunpytest-*\n*.md\n*.xml")
    suite.test("""
        @pytest.mark.infer(model="net.py", batches=[1, 2], tail_tolerance="900%")
        def test_net(infer, infer_batch):
            infer.benchmark(inputs={"x": np.ones((infer_batch, 2), "f")})
    """)
    for words in (["init", "--initial-branch=main"], ["add", "."], ["commit", "--message=Add"]):
        git(suite.path, *words)
    base = git(suite.path, "rev-parse", "HEAD").strip()
    git(suite.path, "checkout", "-b", "change")
    suite.write("net.py", net.format(0.006))
    run = suite.run("--infer-against=main", "--infer-report=report.md", "--junitxml=junit.xml")
    run.assert_outcomes(failed=2)
    page = (suite.path / "report.md").read_text()
    for text in ("\n".join(run.outlines), page):
        (command,) = re.findall("git commit .*", text)
        assert len(re.findall(r"from [\d.]+ to [\d.]+ ms", text)) == 1
        assert base[:10] in text
    assert (suite.path / "junit.xml").read_text().count("Infer-Accept") >= 2
    for row in run.results:
        (check,) = (each for each in row["checks"] if each["verdict"] == "regressed")
        assert check["baseline_ms"] / check["value_ms"] - 1 == pytest.approx(check["change"])
        assert 2 < check["baseline_ms"] < check["value_ms"]
    git(suite.path, *shlex.split(command)[1:])
    suite.run("--infer-against=main").assert_outcomes(passed=2)
