"""Files that are no logs, and logs of any size."""

import tracemalloc

import log_samples as samples
import pytest

from pytest_infer.errors import InputError
from pytest_infer.importers import logs
from pytest_infer.storage import text


def test_files_that_are_no_logs(saved_log, tmp_path):
    for content, words in [
        (" \n", "is empty"),
        (samples.trtexec_10().encode("utf-16-le").decode(), "UTF-16 with no byte-order mark"),
        ("took 3 ms\n", "trtexec, bytemlperf, mace, kneron, loadgen"),
        ('{"schema": 1}', "not the log of a known tool"),
        ('{"Layers": ' + "[" * 100_000, "damaged JSON"),
    ]:
        with pytest.raises(InputError, match=words):
            logs.read(saved_log(content))
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match="Cannot read"):
            logs.read(path)


def test_limits_on_size(saved_log, monkeypatch):
    monkeypatch.setattr(logs, "MAX_JSON_BYTES", 1000)
    with pytest.raises(InputError, match="the limit for JSON"):
        logs.read(saved_log(samples.trtexec_times()))
    monkeypatch.setattr(text, "MAX_LINE_CHARS", 1000)
    with pytest.raises(InputError, match="longer than 1,000 characters"):
        logs.read(saved_log(samples.trtexec_10().replace("\n", " ")))


def test_a_huge_name_is_only_a_name(saved_log):
    run = logs.read_one(saved_log(samples.TRTEXEC_7.replace("softmax", "-" * 300_000)))
    assert [len(name) for name in run.fallbacks] == [300_000]


def test_a_log_is_streamed(saved_log, monkeypatch):
    monkeypatch.setattr(logs.log_text, "_BLOCK_CHARS", 4000)
    noise = "[V] [TRT] trying another tactic for the same layer, as the builder does for minutes\n" * 20_000
    # The first read imports the decoder, whose memory does not depend on the log.
    logs.read_one(saved_log(samples.trtexec_10()))
    path = saved_log(noise + samples.trtexec_10(more=noise))
    tracemalloc.start()
    try:
        assert logs.read_one(path).metrics["qps"] == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()
