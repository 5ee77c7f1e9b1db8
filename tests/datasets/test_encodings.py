"""A text file is read by its byte-order mark, else as `encoding=` says, else as UTF-8. Nothing is guessed."""

import re
from contextlib import closing
from pathlib import Path

import pytest

from pytest_infer import Dataset, InputError
from pytest_infer.datasets.dataset import as_dataset
from pytest_infer.datasets.samples import SampleStore
from pytest_infer.storage import text
from pytest_infer.storage.text import TextFile


@pytest.fixture
def lines(tmp_path):
    def read(content, **options):
        (tmp_path / "a.txt").write_bytes(content)
        return [line for _, line in TextFile(tmp_path / "a.txt", **options).lines()]

    return read


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("encoding", [None, "cp1251", "utf-16"])
def test_a_byte_order_mark_decides(lines, saved_as, encoding):
    assert lines("\ufeffé\n猫".encode(saved_as), encoding=encoding) == ["é", "猫"]


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        *((name, "café") for name in ("cp1252", "latin-1", "latin_1", "mac_roman", "cp850", "UTF8")),
        *((name, "кот") for name in ("cp1251", "koi8_r", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *((name, "猫") for name in ("shift_jis", "cp932", "gbk", "euc_jp", "utf-32-le")),
    ],
)
def test_an_encoding_has_the_name_that_python_gives_it(lines, encoding, word):
    assert lines(f"x\n{word}\n".encode(encoding), encoding=encoding) == ["x", word]


@pytest.mark.parametrize("name", ["cp9999", "hex", "", 1251])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match=f"encoding={name!r} is not a text encoding"):
        Dataset.from_table("a.csv", encoding=name)


@pytest.mark.parametrize("block_bytes", [1, 2, 3, 7, 1000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_block_may_end_inside_a_character_or_a_line_ending(lines, monkeypatch, block_bytes, encoding):
    monkeypatch.setattr(text, "_BLOCK_BYTES", block_bytes)
    assert lines("é\r\n\r\n猫\u2028😀\rb\n\nc\r".encode(encoding)) == ["é", "", "猫\u2028😀", "b", "", "c"]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("number", [1, 2, 40_000])
def test_the_error_gives_the_line_however_late_it_comes(lines, number, ending):
    with pytest.raises(InputError, match=f"a.txt, line {number}: this is not utf-8 text"):
        lines((f"plain{ending}" * (number - 1) + f"café{ending}plain").encode("cp1252"))


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("saved_as", ["utf-32-le", "utf-32-be"])
def test_utf_32_is_refused(lines, saved_as, mark):
    with pytest.raises(InputError, match=r"line 1: .*UTF-32.*Save it as UTF-8"):
        lines(f"{mark}x,label\n".encode(saved_as))


@pytest.mark.parametrize("saved_as", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("encoding", [None, "cp1252", "utf-16"])
@pytest.mark.parametrize("content", ["x,label", "кот\n"])
def test_utf_16_with_no_mark_is_refused(lines, saved_as, encoding, content):
    with pytest.raises(InputError, match=r"line \d: .*UTF-16.*Save it as UTF-8"):
        lines(content.encode(saved_as), encoding=encoding)


def test_a_damaged_file_with_a_mark_gets_no_advice_that_the_mark_would_override(lines):
    with pytest.raises(InputError, match=r"line 2: this is not utf-16le text\. Save it as UTF-8\.$"):
        lines("a\nb".encode("utf-16")[:-1], fix="Give encoding=.")


@pytest.mark.parametrize(
    ("content", "second"),
    [
        (b"12 \xc2\xb5s\r\n13 \xb5s\x81\n", "13 \ufffds\ufffd"),
        ("12 µs\r\n13 µs".encode("utf-16")[:-1], "13 µ\ufffd"),
    ],
)
def test_logs_are_read_leniently(lines, content, second):
    assert lines(content, lenient=True) == ["12 µs", second]


@pytest.mark.parametrize(
    ("file", "content", "bare_path"),
    [
        ("val.csv", "x,label\n1,café\n", "val.csv"),
        ("val.jsonl", '\n{"x": 1, "label": "café"}\n', "val.jsonl"),
        ("images.txt", "\na.png café\n", "images.txt"),
        ("clips.txt", "\na.wav café\n", "clips.txt"),
        ("clips.csv", "file,text\na.wav,café\n", "clips.csv"),
        ("clips/b.txt", "\ncafé\n", "clips"),
        ("prompts.txt", "Name a\ncafé\n", "prompts.txt"),
    ],
)
def test_the_fix_that_the_error_names_works(tmp_path, file, content, bare_path):
    (tmp_path / "clips").mkdir()
    for name in ("a.png", "a.wav", "clips/b.wav"):
        (tmp_path / name).touch()

    def fingerprint(dataset):
        with closing(SampleStore(tmp_path / ".scratch")) as store:
            samples = store.open(as_dataset(dataset, tmp_path))
            return samples.fingerprint(samples.subset(None))

    (tmp_path / file).write_text(content, encoding="utf-8")
    expected = fingerprint(bare_path)
    (tmp_path / file).write_text(content, encoding="cp1252")
    with pytest.raises(InputError, match=f"{file}, line 2: this is not utf-8 text") as failure:
        fingerprint(bare_path)
    call = re.search(r"as in (Dataset.*?\))\. ", str(failure.value))[1]
    fixed = eval(call.replace("...", repr(str(tmp_path / bare_path))), {"Dataset": Dataset, "Path": Path})
    assert fingerprint(fixed) == expected


def test_a_perfect_model_never_gets_a_lower_score_from_a_code_page(suite):
    (suite.path / "pets.csv").write_text("x,label\n0,ёж\n1,fox\n", encoding="cp1251")
    suite.write("echo.py", "load = lambda case: lambda inputs: inputs")
    suite.test("""
        def name(outputs, meta):
            return ["ёж", "fox"][int(outputs["input"][0])]

        @pytest.mark.infer(model="echo.py", dataset="pets.csv")
        def test_unnamed(infer):
            infer.accuracy("exact_match", postprocess=name)

        @pytest.mark.infer(model="echo.py", dataset=Dataset.from_table("pets.csv", encoding="cp1251"))
        def test_named(infer):
            infer.accuracy("exact_match", postprocess=name)
    """)
    named, unnamed = sorted(suite.run().results, key=lambda row: row["id"])
    assert (unnamed["outcome"], unnamed["metrics"]) == ("failed", {})
    assert re.search(r'pets\.csv, line 2: .*from_table\(\.\.\., encoding="cp1252"\)', unnamed["message"])
    assert named["metrics"]["exact_match"] == 1
