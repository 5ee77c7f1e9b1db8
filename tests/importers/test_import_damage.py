"""However a log was saved it reads the same, and a damaged one gives right figures or a clear error."""

import re

import log_samples as samples
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_infer.errors import InputError
from pytest_infer.importers import logs

REAL = [
    "bytemlperf-dcu-resnet50.log",
    "bytemlperf-result-fp16-ipu.json",
    "kneron-kl520-flow.log",
    "mace-benchmark-two-phones.log",
    "mace-benchmark.log",
    "mace-run-two-phones.log",
    "mlperf_log_summary-singlestream.txt",
    "trtexec-10.16-batch4.log",
    "trtexec-10.16-profile-no-summary.log",
    "trtexec-7.1-dla-googlenet.log",
    "trtexec-8.6-batch4.log",
    "trtexec-exportProfile.json",
]
NOT_JSON = [name for name, text in samples.WHOLE.items() if text[0] not in "[{"]
NOT_JSON += [name for name in REAL if not name.endswith(".json")]
SEEDED = settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def each_line(form):
    return lambda text: "".join(form.format(line) for line in text.splitlines())


def lost_newlines(text):
    return " ".join(text.split())


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian utf-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "coloured lines": each_line("\x1b[1;32m{}\x1b[0m\x1b[K\n"),
    "coloured numbers": lambda text: re.sub(r"[\d.]+", "\x1b[36m\\g<0>\x1b[m", text),
    "github": each_line("2026-01-02T03:04:05.1234567Z {}\n"),
    "gitlab": each_line("2026-01-02T03:04:05.123456Z 01O {}\n"),
    "jenkins": each_line("[2026-01-02T03:04:05.123Z] {}\n"),
    "clock": each_line("03:04:05  {}\n"),
    "indented": each_line("\t{}  \n\n"),
    "lost newlines": lost_newlines,
    "deleted newlines": lambda text: text.replace("\n", ""),
    "github with lost newlines": lambda text: lost_newlines(SAVED_AS["github"](text)),
}


@pytest.fixture(params=[*samples.WHOLE, *REAL])
def log(request):
    if request.param in samples.WHOLE:
        return samples.WHOLE[request.param]
    return (request.getfixturevalue("shared") / "logs" / request.param).read_text(encoding="utf-8")


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return logs.read(tmp_path / "log")

    return read


def right_runs(read, content, whole, unchecked=()):
    """Asserts that each run that passes has only figures of one whole run, and returns the pairs."""
    try:
        runs = read(content)
    except InputError:
        return []
    pairs = []
    for run in runs:
        if run.outcome == "failed":
            assert run.message
            assert not run.metrics
            assert not run.layers
            continue
        figures = {name: value for name, value in run.metrics.items() if name not in unchecked}
        # MACE prints its mean twice, once with fewer digits.
        same = [
            each
            for each in whole
            if figures == pytest.approx({name: each.metrics.get(name, -1) for name in figures}, rel=1e-4)
        ]
        assert same, run
        pairs.append((run, same[0]))
    return pairs


def test_the_way_of_saving_changes_nothing(log, read):
    whole = read(log)
    assert all(run.outcome == "passed" for run in whole)
    for way, save in SAVED_AS.items():
        assert read(save(log)) == whole, way


@pytest.mark.parametrize("log", NOT_JSON, indirect=True)
def test_a_prefix_of_unknown_form_changes_nothing(log, read):
    assert read(each_line("board-2  | {}\n")(log)) == read(log)


def check_cut(read, content, whole):
    for run, original in right_runs(read, content, whole):
        assert run.layers in ([], original.layers)
        assert run.batch == original.batch


def test_a_cut_never_gives_a_partial_figure(log, read):
    whole = read(log)
    forms = [log.encode(), lost_newlines(log).encode(), log.encode("utf-16")]

    @SEEDED
    @given(st.randoms(use_true_random=True))
    def cut(random):
        content = random.choice(forms)
        check_cut(read, content[: random.randrange(len(content))], whole)

    cut()


@pytest.mark.parametrize("name", samples.WHOLE)
def test_a_cut_inside_each_number(name, read):
    log = samples.WHOLE[name]
    whole = read(log)
    for number in re.finditer(r"(?<=[ :=])\d[\d.]*(?=\d)", log):
        check_cut(read, log[: number.end()], whole)


def test_garbling_gives_no_wrong_figure(log, read):
    whole = read(log)
    spots = [match.start() for match in re.finditer(r"\d", log)]

    @SEEDED
    @given(st.randoms(use_true_random=True))
    def garble(random):
        text = list(log)
        for _ in range(random.choice([1, 3, 30])):
            spot = random.choice(spots) if random.random() < 0.5 else random.randrange(len(text))
            text[spot] = random.choice("\0\ufffd\x7f?~é")
        lines = "".join(text).splitlines(keepends=True)
        # A list of calls or layers with one left out is a whole list too.
        if log[0] != "[" and random.random() < 0.5:
            del lines[random.randrange(len(lines))]
        right_runs(read, "".join(lines), whole, unchecked=["coverage"])

    garble()


def test_any_splice_gives_results_or_a_clear_error(read):
    pieces = [line for log in samples.WHOLE.values() for line in log.splitlines(keepends=True)]
    extremes = st.sampled_from(["0", "-1", "nan", "1e99", "9" * 30, "", "."])

    @settings(SEEDED, max_examples=300)
    @given(st.sampled_from(list(samples.WHOLE.values())), st.randoms(use_true_random=True), extremes)
    def splice(log, random, extreme):
        lines = log.splitlines(keepends=True)
        for _ in range(random.randrange(4)):
            lines.insert(random.randrange(len(lines)), random.choice(pieces))
        text = re.sub(
            r"[\d.]+", lambda number: extreme if random.random() < 0.1 else number[0], "".join(lines)
        )
        try:
            runs = read(text)
        except InputError:
            return
        assert len({run.id for run in runs}) == len(runs)
        assert all(abs(value) < float("inf") for run in runs for value in run.metrics.values())

    splice()
