"""The public names, which every release must keep."""

import dataclasses
import inspect
import os
import re
import runpy
import shutil

import pytest
from command import command
from locations import RELEASED

import pytest_infer
from pytest_infer import settings
from pytest_infer.backends import registry

EXPORTED = {name: getattr(pytest_infer, name) for name in pytest_infer.__all__}
# Users are handed these, and never make one.
PRIVATE_CONSTRUCTORS = (
    "Comparison",
    "Dataset",
    "Generation",
    "Infer",
    "Metrics",
    "Profile",
)


# A later names file has these in another form, which every call that the manual showed still fits.
REPLACED = {
    "Infer.accuracy(self, *metrics, output=None, postprocess=None, better='higher', label=None)",
    "Infer.record(self, name, value, better='higher', *, imported=False)",
}


def arguments(function):
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def python_names():
    for name, value in EXPORTED.items():
        failure = inspect.isclass(value) and issubclass(value, BaseException)
        protocol = getattr(value, "_is_protocol", False)
        yield name if failure or protocol or name in PRIVATE_CONSTRUCTORS else name + arguments(value)
        own = vars(value).keys() if inspect.isclass(value) else ()
        fields = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for member in sorted(each for each in own if not each.startswith("_") and each not in fields):
            found = getattr(value, member)
            yield f"{name}.{member}" + (arguments(found) if callable(found) else "")


def pytest_names(suite):
    for each in settings.SETTINGS:
        yield f"{each.flag} {each.ini_key}" + f" {each.name}=" * each.marker
    listing = suite.run("--fixtures").stdout.str()
    yield from (f"fixture {name}" for name in sorted(re.findall(r"^(infer\w*)", listing, re.M)))
    listing = suite.run("--markers").stdout.str()
    yield from (f"marker {name}" for name in sorted(re.findall(r"^@pytest\.mark\.(infer\w*)", listing, re.M)))
    yield from (f"backend {name}" for name in sorted(registry.built_in()))


def pinned(pattern):
    return {line for file in RELEASED.glob(pattern) for line in file.read_text().splitlines() if line}


def holds(line, today):
    """Whether today's line is the pinned one, or its signature with more optional arguments at the end."""
    if line == today:
        return True
    start = line[:-1] if line.endswith("()") else line[:-1] + ", "
    if not (line.endswith(")") and today.startswith(start)):
        return False
    added = today[len(start) : -1]
    # The commas inside a default do not part arguments.
    while (plainer := re.sub(r"""'[^']*'|"[^"]*"|\([^()]*\)|\[[^][]*]|{[^{}]*}""", "", added)) != added:
        added = plainer
    return all("=" in each or each.startswith("*") for each in added.split(", "))


@pytest.mark.parametrize(
    ("line", "today", "expected"),
    [
        ("f()", "f(a=1)", True),
        ("f(a)", "f(a, *, b=(1, 2), c='x, y')", True),
        ("f(a)", "f(a, b)", False),
        ("f(a)", "f(a, *, b=1, c)", False),
        ("f(a)", "f(ab=1)", False),
        ("f(a=1)", "f(a=12)", False),
        ("f(a, b=1)", "f(a, c=1, b=1)", False),
        ("backend cpu", "backend cpu2", False),
    ],
)
def test_a_signature_may_only_gain_optional_arguments_at_its_end(line, today, expected):
    assert holds(line, today) == expected


def test_the_public_names_are_the_released_ones(suite):
    """names.txt never changes. New names go in a new file beside it, such as names_2.txt."""
    lines, today = pinned("names*.txt") - REPLACED, {*python_names(), *pytest_names(suite)}
    broken = sorted(line for line in lines if not any(holds(line, each) for each in today))
    assert not broken, "These were promised, and no longer hold."
    unpinned = sorted(each for each in today if not any(holds(line, each) for line in lines))
    assert not unpinned, "Add these to a new names file, such as tests/released/names_2.txt."


def command_names():
    """Each command, with its flags and with its positional arguments by their place."""
    commands = re.findall(r"^ {4}([a-z][\w-]*)", command("--help").out, re.M)
    for words in [[], *([name] for name in commands)]:
        name, said = " ".join(["pytest-infer", *words]), command(*words, "--help")
        assert said.status == 0, said.text
        usage, _, listing = said.out.partition("\n\n")
        yield name
        for entry in re.findall(r"^  (-.*?)(?:  |$)", listing, re.M):
            value = " VALUE" * (not entry.split()[-1].startswith("-"))
            for flag in re.findall(r"(?:^|, )(--?[\w-]+)", entry):
                yield f"{name} {flag}{value}"
                for choices in re.findall(r"{(.*?)}", entry):
                    yield from (f"{name} {flag} {choice}" for choice in choices.split(","))
        # A flag outside brackets is required, so the same call would break if a new one came.
        required = re.findall(r" (--?[\w-]+)", re.sub(r"\[.*?]", "", usage))
        yield f"{name} requires {' '.join(required) or 'no flag'}"
        section = listing.partition("positional arguments:\n")[2].partition("\n\n")[0]
        for place, entry in enumerate(re.findall(r"^  (\S+)", section, re.M), 1):
            needed = entry in re.sub(r"\[.*?]|--?[\w-]+ \S+", "", usage).split()
            kind = "required" if needed else "optional"
            # An argument that may be repeated may also be given once.
            kinds = [kind] + [f"{kind}, repeatable"] * (f"[{entry} ...]" in usage)
            for each in entry.strip("{}").split(","):
                yield from (f"{name} argument {place}: {each} ({kind})" for kind in kinds)


def test_the_command_keeps_its_released_arguments(monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("PYTHON_COLORS", "0")
    assert sorted(pinned("command*.txt") - set(command_names())) == []


@pytest.fixture
def ducks(suite, monkeypatch):
    shutil.copy(RELEASED / "duck_backends.py", suite.path)
    monkeypatch.setenv("PYTHONPATH", str(suite.path), prepend=os.pathsep)
    return suite


def test_the_ducks_have_each_optional_member():
    """The next two tests show that a member is honoured only if a duck has it."""
    classes = runpy.run_path(str(RELEASED / "duck_backends.py"))
    found = set()
    for name, value in classes.items():
        if inspect.isclass(value) and value.__module__ == classes["__name__"]:
            owner = "Engine" if name.endswith("Engine") else "Backend"
            for member, each in vars(value).items():
                signature = re.sub(r"self(, )?", "", arguments(each)) if inspect.isfunction(each) else ""
                found.add(f"{owner}.{member}{signature}")
    assert pinned("optional_members.txt") <= found


def test_the_optional_members_of_a_duck_typed_backend_are_honoured(ducks, monkeypatch):
    monkeypatch.setenv("VISIBLE_PONDS", "5")
    ducks.write("model.duck", "quack")
    ducks.test("""
        def on(name, **more):
            data = Dataset.from_arrays({"x": np.ones((2, 3), "float32")})
            backends = [f"duck_backends:{name}"]
            return pytest.mark.infer(model="model.duck", dataset=data, backends=backends, **more)

        @on("Binding")
        def test_bind_and_totals_ms(infer):
            assert infer.benchmark().compute_ms >= 7

        @on("Binding")
        def test_profile(infer):
            assert [(layer.name, layer.ms) for layer in infer.profile()] == [("quack", 3)]

        @on("Timing")
        def test_time(infer):
            timed = infer.benchmark()
            assert (timed.p50_ms, timed.qps) == pytest.approx((5, 200))

        @on("Estimating")
        def test_figures_and_source(infer):
            assert infer.benchmark().qps == pytest.approx(250)

        @on("Referring")
        def test_reference(infer):
            assert infer.agreement().max_abs_diff == 2

        @on("Absent")
        def test_emulator(infer):
            assert infer.run({"x": np.ones((1, 3), "float32")})["y"].sum() == 3

        @on("Sharing", options={"river": 3})
        def test_shared_resource_and_visibility_variables(infer):
            from filelock import FileLock, Timeout

            infer.run({"x": np.ones((1, 3), "float32")})
            # Other runs on the host, of any release, find a held device by these names.
            for name in ("river-3", "pond-5"):
                with pytest.raises(Timeout):
                    FileLock(f"leases/{name}.lock").acquire(blocking=False)
    """)
    run = ducks.run("--infer-missing=emulate", f"--infer-lease-dir={ducks.path / 'leases'}")
    run.assert_outcomes(passed=7)
    sources = {name.partition("[")[0]: row["source"] for name, row in run.rows.items()}
    assert (sources["test_figures_and_source"], sources["test_emulator"]) == ("estimated", "emulated")


def test_the_kit_converts_its_models_with_a_ducks_from_onnx(ducks):
    run = ducks.run_kit("--infer-backend=duck_backends:Converting", "-x")
    assert "The build was given model.duck." in run.text
