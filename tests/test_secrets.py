"""A secret among the options reaches the engine, and nothing that is stored or shown."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from command import command

from pytest_infer.cli import terminal
from pytest_infer.fixtures.accepting import _without_secrets
from pytest_infer.settings import secrets
from pytest_infer.storage.cache import Cache
from pytest_infer.tiny_models import models

KEY, NEW_KEY = "made-up-Zq7xK2mW9vLp", "made-up-Hn4tB8cR3yJd"
NET = """
    import os

    def load(case):
        given = case.options["api_key"], case.options["db"]
        assert given == (os.environ["KEY"], f"postgres://me:{os.environ['KEY']}@db.invalid/x")
        return lambda inputs: {"y": inputs["x"] * case.options.get("sign", 1)}
"""
TEST = """
    import os

    KEY = os.environ["KEY"]
    rows = Dataset.from_arrays({"x": np.eye(2)[[0, 1] * 4]}, [0, 1] * 4)
    options = {"api_key": KEY, "db": f"postgres://me:{KEY}@db.invalid/x"}

    @pytest.mark.infer(model="net.py", dataset=rows, options=options, max_duration=1)
    def test_it(infer):
        infer.accuracy("top1")
        infer.benchmark()
"""
LOOSE = "--infer-tolerance=90%"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(secrets, "_seen", set())


def holders(suite, *keys):
    """The files that hold one of the keys, among them the terminal's output and the cache's."""
    files = (file for root in (suite.path, Path(os.environ["XDG_CACHE_HOME"])) for file in root.rglob("*"))
    parts = [key[-12:].encode() for key in keys]
    written = (file for file in files if file.is_file() and file.name != "test_model.py")
    return [file.name for file in written if any(part in file.read_bytes() for part in parts)]


def git(*words):
    subprocess.run(["git", "-c", "user.name=T", "-c", "user.email=t@example.invalid", *words], check=True)


@pytest.mark.parametrize(
    "name",
    [
        *("api_key", "apiKey", "APIKEY", "token", "hf_token", "secret", "db_password", "credentials"),
        *("X-Api-Key", "Authorization", "python:api_key", "aws_secret_access_key", "delegate.auth"),
        "api_key_2",
    ],
)
def test_a_name_marks_a_secret(name):
    assert secrets.masked({name: "hush"}) == {name: "REDACTED"}


@pytest.mark.parametrize(
    "options",
    [
        dict.fromkeys(
            ["max_tokens", "tokenizer", "eos_token", "pad_token_id", "cache_key", "keypoints"], KEY
        ),
        dict.fromkeys(["key_variable", "api_key_file", "author", "monkey", "signature", "tokens"], KEY),
        {"key": "logits", "feature_key": "layer4.out", "sentinel_token": "<extra_id_0>", "token": True},
        {
            "url": "http://host:8000/a@b?max_tokens=5",
            "model": "hf://owner/repo@v1",
            "ssh": "ssh://git@host/x",
        },
        {"levels": ["token", "sentence"], "password": None, "api_key": ""},
    ],
)
def test_an_ordinary_option_stays(options):
    assert secrets.masked(options) == options


@pytest.mark.parametrize(
    "form",
    [
        '{"vendor_key": "KEY"}',
        '{"headers": {"Authorization": "Bearer KEY", "Accept": "*/*"}}',
        '{"headers": [["X-Api-Key", "KEY"]]}',
        '{"headers": [{"name": "Authorization", "value": "KEY"}]}',
        '{"headers": ["Authorization: Bearer KEY"]}',
        '{"headers": "{\\"api-key\\": \\"KEY\\"}"}',
        '{"credentials": {"user_id": "KEY", "others": ["KEY"]}}',
        '{"arguments": ["--token", "KEY", "--fast"]}',
        '{"db": "postgres://me:a/b@KEY@db.invalid:5/x"}',
        '{"url": "https://KEY@host.invalid/x"}',
        '{"url": "https://host.invalid/x?size=2&key=KEY&sig=KEY"}',
        '{"db": "host=db.invalid;password=KEY;port=5"}',
        '{"api_key": "KEY", "url": "https://host.invalid/KEY/x"}',
    ],
)
def test_a_secret_is_masked_wherever_it_stands_and_the_candidates_takes_its_place(form):
    old, new = (json.loads(form.replace("KEY", key)) for key in (KEY, NEW_KEY))
    stored = secrets.masked(old)
    assert KEY not in str(stored)
    assert stored == secrets.masked(new) == secrets.masked(stored)
    assert secrets.unmasked(stored, new) == new


def test_the_baseline_keeps_what_is_no_secret():
    stored = secrets.masked({"db": f"pg://me:{KEY}@old/x", "token": KEY, "size": 1})
    own = {"db": f"pg://me:{NEW_KEY}@new/x", "client": {"token": 1234}, "size": 2}
    assert secrets.unmasked(stored, own) == {"db": f"pg://me:{NEW_KEY}@old/x", "token": 1234, "size": 1}


def test_a_secret_is_struck_in_part_and_escaped_but_not_from_other_words():
    secrets.remember({"auth": f"Bearer {KEY}", "password": "a b/c'd\\e", "secret": "test"})
    text = f"{KEY[:11]}... a%20b%2Fc%27d%5Ce test test_net pg://me:other@host"
    assert secrets.struck(text) == "REDACTED... REDACTED REDACTED test_net pg://me:REDACTED@host"


def test_a_command_prints_no_secret(capsys):
    secrets.remember({"token": KEY})
    terminal.say(f"The runtime refused {KEY}.")
    assert capsys.readouterr().out == "The runtime refused REDACTED.\n"


def test_a_cache_entry_does_not_list_a_secret(tmp_path):
    entry = Cache(tmp_path).entry({"options": {"api_key": KEY}}, id)
    assert json.loads((entry.folder.parent / "entry.json").read_text())["key"] == {
        "options": {"api_key": "REDACTED"}
    }


@pytest.mark.full_tier
def test_a_failure_that_echoes_a_secret_shows_it_nowhere(suite, workers, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(suite.path / "summary.md"))
    suite.write(
        "net.py",
        """
        import os

        def load(case):
            print("using", case.options["token"])
            if case.options.get("crash"):
                os._exit(3)
            raise ValueError(case.options)
        """,
    )
    suite.test(f"""
        sets = [{{"token": "{KEY}"}}, {{"token": "{NEW_KEY}"}}, {{"token": "{KEY}", "crash": True}}]

        @pytest.mark.infer(model="net.py", options=sets)
        def test_engine(infer):
            infer.run({{"x": np.ones((1, 2))}})

        @pytest.mark.infer(model="net.py", options={{"token": "{KEY}"}})
        def test_own(infer):
            print(sets)
            assert not sets
    """)
    run = suite.run(workers, "-l", "--junitxml=junit.xml", "-ojunit_logging=all", "--infer-report=page.html")
    run.assert_outcomes(failed=4)
    assert "using REDACTED" in run.text
    assert "test_engine[python-fp32-b1-token=REDACTED2]" in run.rows
    assert holders(suite, KEY, NEW_KEY) == []


@pytest.mark.full_tier
def test_an_old_baseline_with_a_secret_matches_and_loses_it(suite, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    suite.write("net.py", NET)
    suite.test(TEST)
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    assert holders(suite, KEY) == []
    file = suite.path / "base/results.json"
    file.write_text(file.read_text().replace("REDACTED", KEY))
    monkeypatch.setenv("KEY", NEW_KEY)
    # An interpreter of its own makes the baseline's side load, for pairs.
    flags = ["--infer-baseline=base", LOOSE, f"--infer-baseline-python={sys.executable}"]
    run = suite.run(*flags, "--infer-save-baseline=base")
    run.assert_outcomes(passed=1)
    assert "paired" in [check["kind"] for check in run.results[0]["checks"]]
    run = suite.run(*flags, "--infer-option=sign=-1", "--infer-option", f"python:api_key={NEW_KEY}")
    assert "top1 regressed" in run.text
    assert holders(suite, KEY, NEW_KEY) == []


@pytest.mark.full_tier
def test_an_old_baseline_loses_the_secrets_in_the_ids_of_a_sweep(clocked):
    def sweep(*keys):
        clocked.models(f"options={[{'token': key} for key in keys]}", net=1)

    sweep(KEY, NEW_KEY)
    clocked.save().assert_outcomes(passed=2)
    file = clocked.baseline / "results.json"
    text = file.read_text().replace("REDACTED1", KEY).replace("REDACTED2", NEW_KEY)
    file.write_text(text.replace("REDACTED", KEY))
    run = clocked.check("--infer-save-baseline=base")
    assert (run.ret, run.missing, [bool(row["checks"]) for row in run.results]) == (0, [], [True, True])
    assert holders(clocked.suite, KEY, NEW_KEY) == []


def test_the_advised_command_holds_no_secret():
    words = ["--infer-option=api_key=a b", "--infer-option", "cpu:token=x", "--my-token", "x", "--size=2"]
    words += ["--infer-option=db=pg://me:x@host/y", "--infer-option=max_tokens=5"]
    assert _without_secrets(words) == [
        *(
            "--infer-option=api_key=YOURS",
            "--infer-option",
            "cpu:token=YOURS",
            "--my-token=YOURS",
            "--size=2",
        ),
        *("--infer-option=db=pg://me:YOURS@host/y", "--infer-option=max_tokens=5"),
    ]


@pytest.mark.full_tier
def test_a_revisions_cached_record_holds_no_secret_and_still_loads(suite, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    suite.write("conftest.py", "import os\nos.environ['COPIED_TOKEN'] = os.environ['KEY']")
    suite.write("net.py", NET)
    suite.test(TEST)
    suite.write(".gitignore", "*\n!*.py")
    git("init", "-qb", "main")
    git("add", "net.py", "conftest.py", "test_model.py")
    git("commit", "-qm", "Start")
    suite.write("net.py", NET + "\n    EDITED = True")
    for _ in range(2):
        run = suite.run("--infer-against=main", LOOSE)
        run.assert_outcomes(passed=1)
        assert "paired" in [check["kind"] for check in run.results[0]["checks"]]
    assert holders(suite, KEY) == []


def test_a_wrong_marker_does_not_quote_its_secret(suite):
    suite.test(f"""
        @pytest.mark.infer(model="net.py", options={{"api_key": "{KEY}", "when": object()}})
        def test_it(infer):
            pass
    """)
    assert "'api_key': 'REDACTED'" in suite.run().text


@pytest.mark.full_tier
def test_init_writes_no_secret_into_a_test(tmp_path):
    models.stack(tmp_path / "net.onnx", width=8)
    target, option = tmp_path / "test_net.py", f"--option=session.my_token={KEY}"
    text = command("init", tmp_path / "net.onnx", option, "-o", target).text
    assert "leaves out the option session.my_token" in text
    assert KEY not in text + target.read_text()


def test_control_characters_in_a_failure_do_not_reach_the_terminal(suite):
    suite.write("net.py", "def load(case): raise ValueError('\\x1b]0;title\\x07 \\x9b2J')")
    suite.test("""
        @pytest.mark.infer(model="net.py")
        def test_it(infer):
            infer.run({"x": np.ones((1, 2))})
    """)
    run = suite.run()
    assert r"ValueError: \x1b]0;title\x07 \x9b2J" in run.text
    assert run.text.isprintable()


@pytest.mark.full_tier
def test_control_characters_in_a_commit_message_do_not_reach_the_terminal(suite, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    suite.write("net.py", NET)
    suite.test(TEST.replace("infer.benchmark()", ""))
    git("init", "-qb", "main")
    git("add", "net.py", "test_model.py")
    git("commit", "-qm", "Start")
    git("checkout", "-qb", "change")
    suite.write("net.py", NET.replace('"sign", 1', '"sign", -1'))
    git("commit", "-qam", "Retrain\n\nInfer-Accept: \x1b[31mtop1")
    run = suite.run("--infer-against=main")
    assert r"\x1b[31mtop1" in run.text
    assert run.text.isprintable()


def test_an_array_among_the_options_is_left_as_it_is():
    examples = np.arange(3)
    assert secrets.masked({"examples": {"token": examples}})["examples"]["token"] is examples
