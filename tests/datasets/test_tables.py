import contextlib
import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import SampleStore
from pytest_infer.datasets.sources import delimited
from pytest_infer.errors import InputError

CLEAN = "size,café,weight,label\n1.5,é,1200.25,0\n-2,b,3,1\n"


def read(folder, content, name="data.csv", **options):
    """The batches of one sample each, and the fingerprint."""
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with contextlib.closing(SampleStore(folder / "scratch")) as store:
        samples = store.open(Dataset.from_table(folder / name, **options))
        return list(samples.batches(samples.subset(None), 1)), samples.fingerprint(samples.subset(None))


@pytest.mark.parametrize(
    "content",
    [
        *(("\ufeff" + CLEAN).encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN + "\x1a",
        ",\xa0,\n" + CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n\n,,,\n"),
        CLEAN.replace("size", "Size").replace("label", "LABEL"),
        CLEAN.replace("1200.25", '"1,200.25"'),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Flowers, measured in May\n\n" + CLEAN,
        ",size,café,weight,label\n0,1.5,é,1200.25,0\n1,-2,b,3,1\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    batches, fingerprint = read(tmp_path, content)
    assert [(b.inputs.tolist(), b.labels) for b in batches] == [([[1.5, 1200.25]], [0]), ([[-2, 3]], [1])]
    assert batches[0].inputs.dtype == "float32"
    assert (batches[0].metas[0]["row"]["size"], batches[0].metas[0]["row"]["café"]) == ("1.5", "é")
    assert fingerprint == read(tmp_path, CLEAN)[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x,label\n1,0\n2,3,0\n", "line 3: 3 cells"),
        ("a.csv", "x,label\n1,0\n2,\n", "line 3: 'label' is empty"),
        ("a.csv", "x,label\n1,0\nn/a,1\n2,1\n", "line 3: 'x' holds numbers"),
        ("a.csv", "x,label\n1,0\n,1\n", "line 3: 'x' holds numbers"),
        ("a.csv", 'x,label\n1,"0\n2,1\n', "line 2: a quote"),
        ("a.csv", 'x,label\n"1,234",0\n', "line 2: the comma in 1,234"),
        ("a.csv", "x;label\n1,5;0\n2.5;1\n", "line 3: 'x' has 2.5, but 1,5"),
        ("a.csv", "x,label\n1,0\n2,n/a\n3,1\n", "line 3: the label is 'n/a'"),
        ("a.csv", "x,label\n1,0\n2,NaN\n", "line 3: 'label' is empty or not finite"),
        ("a.csv", "x,X,label\n1,2,0\n", "line 1: two columns"),
        ("a.csv", "1,2\n3,4\n", "line 1: these are numbers"),
        ("a.csv", "5,1\nx,label\n1,0\n", "line 1: this looks like a row"),
        ("a.csv", "x,label\n1,0\nx,label\n", "line 3: the header is here again"),
        ("a.csv", "text,label\nfine,0\n", "preprocess="),
        ("a.csv", b"x,label\n\x81,0\n", "line 2: this is not .* text.*encoding="),
        ("a.csv", "5.1,3.5,setosa\n4.9,3.0,setosa\n", "line 1: these are numbers"),
        ("a.csv", "x,label\n1,cat\n2,cat\n3,CAT\n", "line 4: the label is 'CAT', but 'cat' on line 2"),
        ("a.csv", "x,label\n1e39,0\n", "line 2: a number is too large"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\nsize 1\n", "git lfs pull"),
        pytest.param("a.csv", "x," * 500_000 + "label\n", "line 1: more than 500,000 columns", id="wide"),
        ("a.jsonl", '{"x": 1, "label": 0, "label": 1}\n', "line 1: .*'label' comes twice"),
        ("a.jsonl", '{"x": ' + "[" * 32 + "]" * 32 + "}\n", "line 1: .*more than 32 deep"),
        pytest.param("a.jsonl", "[" * 200_000, "line 1: .*more than 32 deep", id="deep"),
        ("a.csv", "\n", "is empty"),
        ("a.jsonl", '{"x": 1}\n\n{"x": \n', "line 3: not valid JSON"),
        ("a.jsonl", '{"x": [1, null], "label": 0}\n', "line 1: 'x' holds numbers"),
        ("a.jsonl", "[1]\n", "line 1: not a JSON object"),
        ("a.jsonl", '{"x": 1, "label": 0}\n{"label": 0}\n', "line 2: 'x' holds numbers"),
    ],
)
def test_a_broken_or_ambiguous_table_is_explained(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as raised:
        read(tmp_path, content, name)
    assert name in str(raised.value)


def test_tsv_has_no_quoting_and_labels_keep_their_kind(tmp_path):
    content = 'text\tlabel\n"so\t1\n\nso"\t2\n"a ""b"""\t1,0\n'
    batches, _ = read(tmp_path, content, "a.tsv", preprocess=lambda row: row["text"])
    found = [(b.inputs[0], b.labels[0], b.metas[0]["id"]) for b in batches]
    assert found == [('"so', 1, "line 2"), ('so"', 2, "line 4"), ('a "b"', "1,0", "line 5")]


def test_json_lines_and_a_named_label(tmp_path):
    content = '{"id": "a", "x": [1, 2], "y": 0.5, "price": 2.5}\n'
    (batch,), _ = read(tmp_path, content, "a.jsonl", label="Price")
    assert (batch.inputs.tolist(), batch.labels) == ([[1, 2, 0.5]], [2.5])
    with pytest.raises(InputError, match="Did you mean 'price'"):
        read(tmp_path, content, "a.jsonl", label="prise")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "# label,x\n1.000e+00,2.500e+00\n0.000e+00,3.000e+00\n"),
        ("a.jsonl", '{"x": 2.5, "label": 1}\n{"Label": 0, "X": 3}\n'),
    ],
)
def test_the_label_never_becomes_an_input(tmp_path, name, content):
    batches, _ = read(tmp_path, content, name)
    assert [(b.inputs.tolist(), b.labels) for b in batches] == [([[2.5]], [1]), ([[3]], [0])]


@pytest.mark.parametrize("labels", [["a", "A", "a", "A"], ["The", "the", "end"]])
def test_case_counts_in_letters_and_in_transcripts(tmp_path, labels):
    batches, _ = read(tmp_path, "x,label\n" + "".join(f"1,{label}\n" for label in labels))
    assert [batch.labels[0] for batch in batches] == labels


def test_a_cell_may_hold_a_long_document(tmp_path):
    limit = csv.field_size_limit()
    (batch,), _ = read(tmp_path, f'text,label\n"{"a," * 10**5}",1\n', preprocess=lambda row: len(row["text"]))
    assert (batch.inputs.tolist(), csv.field_size_limit()) == ([200_000], limit)


def test_a_wide_row_is_not_searched_for_each_column(tmp_path, monkeypatch):
    folded, fold = [], delimited.fold
    monkeypatch.setattr(delimited, "fold", lambda name: folded.append(name) or fold(name))
    (batch,), _ = read(tmp_path, "label" + "".join(f",p{n}" for n in range(784)) + "\n7" + ",1" * 784)
    assert batch.inputs.shape == (1, 784)
    assert len(folded) < 10 * 784


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    texts=st.lists(st.text('ab ,;\t"\né', max_size=8).map(str.strip), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, texts, delimiter):
    folder = tmp_path_factory.mktemp("table")
    with (folder / "written").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("label", "text"), *enumerate(texts)])
    batches, _ = read(folder, (folder / "written").read_bytes(), preprocess=lambda row: 0)
    assert [(b.labels[0], b.metas[0]["row"]["text"]) for b in batches] == list(enumerate(texts))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    pieces=st.lists(
        st.sampled_from([*',;\t"\n\n\r 1.-e{}\0é', "label", "x,label\n", '{"x": 1}']), max_size=14
    ),
    name=st.sampled_from(["a.csv", "a.tsv", "a.jsonl"]),
)
def test_any_text_is_read_or_explained(tmp_path_factory, pieces, name):
    with contextlib.suppress(InputError):
        assert read(tmp_path_factory.mktemp("table"), "".join(pieces), name)[0]


def test_sst2(tmp_path, shared):
    content = (shared / "data/sst2/dev.tsv").read_bytes()
    batches, _ = read(tmp_path, content, "dev.tsv", preprocess=lambda row: row["sentence"])
    assert (len(batches), sum(batch.labels[0] for batch in batches)) == (872, 444)
