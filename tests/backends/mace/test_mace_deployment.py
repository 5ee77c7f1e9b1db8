"""Reading MACE's deployment YAML."""

import hashlib
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_infer.backends.mace.deployment import as_yaml, read_deployment
from pytest_infer.backends.mace.mace_run import MaceTensor
from pytest_infer.errors import InputError

GRAPH, WEIGHTS = (hashlib.sha256(content).hexdigest() for content in (b"graph", b"weights"))
YAML = f"""\
# Needs ${{NO_VARIABLE}}.
library_name: faces
target_abis: [armeabi-v7a, arm64-v8a]
models:
  faces:
    platform: caffe
    model_file_path: net.prototxt
    model_sha256_checksum: {GRAPH}
    weight_file_path: net.caffemodel
    weight_sha256_checksum: {WEIGHTS.upper()}
    subgraphs:
      - input_tensors:
          - data
          - 7
        input_shapes:
          - 1, 112,112,3
          - 1
        input_data_types: [float32, int32]
        output_tensors: fc1
        output_shapes: 1,512
        validation_inputs_data: nowhere
    runtime: cpu+gpu
    winograd: 0
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "mace").mkdir()
    (tmp_path / "net.prototxt").write_bytes(b"graph")
    (tmp_path / "mace/net.caffemodel").write_bytes(b"weights")

    def read(text, name=None, encoding="utf-8"):
        (tmp_path / "net.yml").write_bytes(text.encode(encoding))
        return read_deployment(tmp_path / "net.yml", name, tmp_path / "mace")

    return read


def test_a_deployment_is_read_and_written_back(read, tmp_path):
    deployment = read(YAML)
    assert deployment.inputs == [
        MaceTensor("data", [1, 112, 112, 3], "float32", "NHWC"),
        MaceTensor("7", [1], "int32", "NHWC"),
    ]
    assert deployment.outputs == [MaceTensor("fc1", [1, 512], "float32", "NHWC")]
    assert (deployment.runtime, deployment.abis) == ("gpu", ["armeabi-v7a", "arm64-v8a"])
    assert list(deployment.files.values()) == [tmp_path / "net.prototxt", tmp_path / "mace/net.caffemodel"]
    assert deployment.rest == {"platform": "caffe", "winograd": 0}
    again = read(as_yaml(deployment, "model"))
    assert vars(again) == vars(deployment) | {"abis": []}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_how_it_was_saved_does_not_matter(read, encoding):
    assert read(YAML.replace("\n", "\r\n").replace("cpu+gpu", "GPU"), encoding=encoding) == read(YAML)


def test_variables_and_a_choice_of_model(read, monkeypatch):
    monkeypatch.setenv("NET", "net")
    assert read(YAML.replace("net.", "${NET}.") + "  other: {}\n", "faces") == read(YAML)


def test_a_url_is_left_to_the_converter_with_its_checksum(read):
    deployment = read(YAML.replace("net.prototxt", "https://models.invalid/net"))
    assert (deployment.files["model_file_path"], deployment.sha256s["model_file_path"]) == (
        "https://models.invalid/net",
        GRAPH,
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (GRAPH, WEIGHTS, f"has the SHA-256 {GRAPH}, and model_sha256_checksum says {WEIGHTS}"),
        (WEIGHTS.upper(), "abc", "weight_sha256_checksum says abc"),
        (GRAPH, "", f"model_sha256_checksum is missing. Add the SHA-256 of .*: {GRAPH}"),
        ("net.prototxt", "net.prototx", "Did you mean 'net.prototxt'"),
        ("net.prototxt", "${UNSET_FOLDER}/x", "UNSET_FOLDER, which is not set"),
        ("winograd: 0", "winograd: 0\n  other: {}", "has the models faces, other"),
        ("models:", "nets:", "has no `models`"),
        ("models:", "models: [", "not valid YAML"),
        ("winograd: 0", "winograd: !!python/name:os.getcwd", "not valid YAML"),
        ("cpu+gpu", "gpuu", "Did you mean 'gpu'"),
        ("    platform: caffe\n", "", "platform is missing"),
        ("1,512", "-1,512", "Write sizes above 0"),
        ("          - 1\n", "", "one entry in input_shapes for each of data, 7"),
        ("int32]", "int64]", "input_data_types has 'int64'"),
        ("- data\n          - 7", "- a/b\n          - a:b", "cannot tell"),
        ("    runtime:", "      - {}\n    runtime:", "several subgraphs"),
    ],
)
def test_a_mistake_is_named(read, old, new, words):
    with pytest.raises(InputError, match=words):
        read(YAML.replace(old, new))


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(0, len(YAML)),
    st.integers(0, 40),
    st.sampled_from(["", "\n", "[]", "{}", ": ", "- ", "~", "\0"]),
)
def test_a_garbled_deployment_is_verified_or_refused(read, start, length, filler):
    with suppress(InputError):
        deployment = read(YAML[:start] + filler + YAML[start + length :])
        assert deployment.sha256s["model_file_path"] == GRAPH
