"""Datasets of speech and of lines of text, as people save them."""

import wave
from contextlib import closing

import numpy as np
import pytest

from pytest_infer import Dataset, InputError
from pytest_infer.datasets.dataset import as_dataset
from pytest_infer.datasets.samples import SampleStore

SAID = ["Turn left, then stop", "42"]


def write_wav(path, rate_hz=16_000, channels=1):
    path.parent.mkdir(exist_ok=True)
    tone = np.sin(np.arange(rate_hz // 10) * 2 * np.pi * 440 / rate_hz) * 16384
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate_hz, 0, "NONE", ""))
        file.writeframes(np.repeat(tone, channels).astype("<i2").tobytes())


@pytest.fixture
def folder(tmp_path):
    for name in ("a.wav", "b.wav"):
        write_wav(tmp_path / "clips" / name)
    return tmp_path / "clips"


def batches(value, folder, **more):
    with closing(SampleStore(folder.parent)) as store:
        samples = store.open(as_dataset(value, folder))
        return list(samples.batches(samples.subset(None), 1, **more))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "a.wav Turn left, then stop\n\nb.wav  42\n"),
        ("1-2.trans.txt", "a Turn left, then stop\nb 42"),
        ("metadata.csv", 'file_name,transcription\na.wav,"Turn left, then stop"\nb.wav,42'),
        (
            "list.CSV",
            "\ufeffOur clips\r\nText;Seconds;File\r\nTurn left, then stop;1,5;a.wav\r\n;;\r\n42;2;b.wav\r\n",
        ),
        ("metadata.csv", "a|Turn l., then stop|Turn left, then stop\nb|42|42"),
        ("list.tsv", "./a.wav\tTurn left, then stop\nb.wav\t42"),
        (
            "list.jsonl",
            '{"audio": "a.wav", "text": "Turn left, then stop", "s": 1}\n{"audio": "b.wav", "text": 42}',
        ),
    ],
)
def test_a_list_reads_the_same_by_itself_or_in_its_folder(folder, name, text):
    (folder / name).write_bytes(text.encode())
    (folder / "README.txt").write_text("Two clips.")
    for value in (folder, name, Dataset.from_audio(".", labels=name)):
        assert [batch.labels[0] for batch in batches(value, folder)] == SAID


def test_transcripts_may_lie_beside_their_files_or_come_in_pairs(folder):
    pairs = Dataset.from_audio(zip(["a.wav", folder / "b.wav"], SAID, strict=True))
    assert [batch.labels[0] for batch in batches(pairs, folder)] == SAID
    (folder / "a.txt").write_text("Turn left,\nthen stop\n")
    with pytest.raises(InputError, match=r"b\.wav has no transcript"):
        batches(folder, folder)
    (folder / "b.TXT").write_text("42", encoding="utf-16")
    assert [batch.labels[0] for batch in batches(folder, folder)] == SAID


def test_any_file_becomes_a_mono_waveform_at_one_rate(folder):
    write_wav(folder / "b.wav", 44_100, channels=2)
    usual, other = batches(folder, folder)
    assert (other.inputs.dtype, other.inputs.shape, other.metas[0]["sample_rate_hz"]) == (
        "float32",
        (1, 1600),
        16_000,
    )
    assert np.allclose(other.inputs[0, 200:-200], usual.inputs[0, 200:-200], atol=1e-3)
    assert batches(Dataset.from_audio(folder, sample_rate_hz=None), folder)[1].inputs.shape == (1, 4410)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("list.txt", "a.wav one\nc.wav two", "line 2: there is no WAV file"),
        ("list.txt", "a.wav one\na.wav two", "line 2: a.wav is listed a second time"),
        ("list.csv", "a.wav,one, two\nb.wav,three", "line 1: cannot tell which cell is the transcript"),
        ("list.csv", "a.wav|turn left|0\nb.wav|stop|1", "line 1: cannot tell which cell is the transcript"),
        (
            "list.csv",
            "a.wav|turn left|bob\nb.wav|stop|al",
            "line 1: cannot tell which cell is the transcript",
        ),
        ("list.csv", "file,duration\na.wav,1.2\nb.wav,2", "call the transcripts' column 'text'"),
        ("list.csv", "z,turn left\na,go", "names no WAV file that exists"),
        ("list.txt", "z turn left\na go\nb stop", "line 1: there is no WAV file"),
        ("a.wav", "RIFF\0\1\0\0WAVE", "cut short: it has 12 of 256 bytes"),
        ("a.wav", "RIFF", "not a readable WAV file"),
        ("a.wav", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_fault_is_named(folder, name, text, said):
    (folder / name).write_text(text)
    with pytest.raises(InputError, match=said):
        batches(folder, folder)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_of_features_that_names_wav_files_stays_a_table(folder, delimiter):
    (folder / "features.csv").write_text(
        "file,tempo,Label\na.wav,120,1\nb.wav,90,0\n".replace(",", delimiter)
    )
    assert [batch.inputs.tolist() for batch in batches("features.csv", folder)] == [[[120]], [[90]]]


@pytest.mark.parametrize(
    "lines",
    [
        ["Describe cat.png", "Say hello to the whole world", "Why?"],
        ["Hi"],
        ["a, b; c|d"],
        ["Why so?", "cat.jpg is what format?"],
        ["Why so?", "song.wav is what format?"],
        ["Node.js is a", "The sky is"],
    ],
)
def test_a_text_file_that_lists_no_files_is_a_dataset_of_its_lines(tmp_path, lines):
    (folder := tmp_path / "texts").mkdir()
    (folder / "prompts.txt").write_text("\n\n".join(lines))
    assert [batch.inputs.item() for batch in batches("prompts.txt", folder, as_text=True)] == lines


def test_a_prompt_that_reads_as_an_entry_gets_the_cure(folder):
    (folder / "prompts.txt").write_text("cat.jpg is what format?")
    with pytest.raises(InputError, match=r"give them with Dataset\.from_samples"):
        batches("prompts.txt", folder)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "dev.json",
            '{"audio_filepath": "a.wav", "offset": 0, "duration": 0.025, "text": "one"}\n'
            '{"audio_filepath": "a.wav", "offset": 0.05, "words": [{"word": "two"}]}',
        ),
        ("dev.csv", "wav,start,stop,wrd\na.wav,0,400,one\na.wav,800,1600,two"),
        ("dev.csv", "File;Start;End;Text\na.wav;0;0,025;one\na.wav;0,05;0,1;two"),
    ],
)
def test_a_list_may_name_parts_of_a_recording(folder, name, text):
    (folder / name).write_text(text)
    assert [(each.inputs.shape[1], *each.labels) for each in batches(name, folder)] == [
        (400, "one"),
        (800, "two"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.jsonl", '{"audio": "a.wav", "offset": 5, "text": "a"}', "asks for 5 to"),
        ("a.jsonl", '{"audio": "a.wav", "sentence": "b", "text": "a"}', "could each be the transcript"),
        ("a.csv", "a.wav|call 911|en", "cannot tell which cell"),
        ("a.json", '[\n{"audio": "a.wav", "text": "a"}\n]', "JSON Lines"),
    ],
)
def test_a_list_is_not_guessed_at(folder, name, text, said):
    (folder / name).write_text(text)
    with pytest.raises(InputError, match=said):
        batches(Dataset.from_audio(name), folder)


def test_librispeech_is_read_as_it_ships(tmp_path):
    import soundfile

    for chapter in ("1", "2"):
        (folder := tmp_path / "dev-clean/84" / chapter).mkdir(parents=True)
        soundfile.write(folder / f"84-{chapter}-0000.flac", np.zeros(160), 16_000)
        (folder / f"84-{chapter}.trans.txt").write_text(f"84-{chapter}-0000 CHAPTER {chapter}\n")
    assert [each.labels[0] for each in batches("dev-clean", tmp_path)] == ["CHAPTER 1", "CHAPTER 2"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "prompt\nHello, you\nWell, go\n"),
        ("a.csv", 'Our prompts\r\n\r\nPrompt\r\nHello, you\r\n"Well, go"\r\n'),
        ("a.csv", ',prompt\n0,"Hello, you"\n1,"Well, go"\n'),
        ("a.csv", '"","question"\n"1","Hello, you"\n"2","Well, go"\n'),
    ],
)
def test_a_table_of_one_column_is_read_whole(folder, name, text):
    (folder / name).write_text(text)
    assert [each.inputs[0] for each in batches(name, folder, as_text=True)] == ["Hello, you", "Well, go"]


def test_timits_frames_are_no_words_and_a_bare_name_is_no_silence(tmp_path):
    for name in "ab":
        write_wav(tmp_path / f"{name}.wav")
        (tmp_path / f"{name}.txt").write_text(f"0 16000 say {name}\n")
    with closing(SampleStore(tmp_path)) as store:
        samples = store.open(Dataset.from_audio(tmp_path))
        assert [each.labels[0] for each in samples.batches(samples.subset(None), 1)] == ["say a", "say b"]
        (tmp_path / "list.txt").write_text("a.wav say a\nb.wav\n")
        with pytest.raises(InputError, match="has no transcript"):
            len(store.open(Dataset.from_audio(tmp_path / "list.txt")).subset(None))
