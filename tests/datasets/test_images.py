import contextlib
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.imagenet import decode_image, imagenet_preprocess
from pytest_infer.datasets.samples import SampleStore
from pytest_infer.errors import InputError


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(SampleStore(tmp_path / "scratch")) as store:
        yield store


def draw(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 2), (10, 20, 30)).save(folder / name)
    return folder


def labels_by_id(store, dataset):
    samples = store.open(dataset)
    return {b.metas[0]["id"]: b.labels[0] for b in samples.batches(samples.subset(None), 1)}


def test_class_folders(store, tmp_path):
    folder = draw(tmp_path / "val", "dog/a.PNG", "ant/deep/b.png")
    (folder / "cat").mkdir()
    for clutter in ".DS_Store", "dog/._a.PNG", "dog/Thumbs.db", "README.md":
        (folder / clutter).touch()
    assert labels_by_id(store, Dataset.from_images(folder)) == {"ant/deep/b.png": 0, "dog/a.PNG": 2}
    (tmp_path / "synsets.txt").write_text("dog a pet\nant an insect\n")
    for classes in ["Dog", "ant"], {"dog": 0, "ant": 1}, tmp_path / "synsets.txt":
        dataset = Dataset.from_images(folder, classes=classes, label_offset=1)
        assert labels_by_id(store, dataset) == {"ant/deep/b.png": 2, "dog/a.PNG": 1}
    with pytest.raises(InputError, match="'ant' is not in classes="):
        len(Dataset.from_images(folder, classes=["dog"]))


def test_a_class_may_have_a_side_files_name_or_a_decomposed_accent(store, tmp_path):
    folder = draw(tmp_path / "val", "notice/a.png", "e\u0301te\u0301/b.png")
    for clutter in "LICENSE", "paper.pdf", "notice/Icon\r":
        (folder / clutter).touch()
    found = labels_by_id(store, Dataset.from_images(folder))
    assert found == {"notice/a.png": 0, "e\u0301te\u0301/b.png": 1}


def test_folders_nest_32_deep(tmp_path):
    assert len(Dataset.from_images(draw(tmp_path, "a/" * 32 + "x.png"))) == 1
    with pytest.raises(InputError, match="more than 32 folders deep"):
        len(Dataset.from_images(draw(tmp_path, "a/" * 33 + "x.png")))


def test_numbered_folders_are_their_own_labels_and_a_flat_folder_has_none(store, tmp_path):
    folder = draw(tmp_path / "val", "10/a.png", "2/b.png")
    assert labels_by_id(store, Dataset.from_images(folder)) == {"10/a.png": 10, "2/b.png": 2}
    assert not store.open(Dataset.from_images(folder / "2")).labelled


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("loose.png", "in no class folder"),
        ("dog/b.heic", "suffix"),
        ("dog/b.pdf", "suffix"),
        ("dog/b.png", "Cannot decode"),
    ],
)
def test_no_file_is_dropped_in_silence(store, tmp_path, name, message):
    folder = draw(tmp_path / "val", "dog/a.png")
    (folder / name).write_text("not an image")
    with pytest.raises(InputError, match=message) as raised:
        labels_by_id(store, Dataset.from_images(folder))
    assert name in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "a.png 3\nsub/café 1.png 0\n",
        "Validation set\n\n./a.png   3\r\nSUB\\cafe\u0301 1.PNG 0",
        "file\tlabel\tname\na.png\t3\ttench, a fish\nsub/café 1.png\t0\then\n",
        '\ufeffMy images;\nLabel ; File\n3 ; a.png\n;\n0;"sub/café 1.png"\n',
        "a.png,3\n# old.png,4\nsub/café 1.png,0\n\x1a",
        "file.name;label\na.png;3,0\nsub/café 1.png;0,0\n",
        "a.png,3E+00\nsub/café 1.png,0E+00\n",
        "a.png 3.000000e+00\nsub/café 1.png 0.000000e+00\n",
    ],
)
def test_label_lists(store, tmp_path, text):
    folder = draw(tmp_path / "val", "a.png", "sub/café 1.png")
    (folder / "list.txt").write_bytes(text.encode())
    for dataset in Dataset.from_images(folder / "list.txt"), Dataset.from_images(folder, folder / "list.txt"):
        assert labels_by_id(store, dataset) == {"a.png": 3, "sub/café 1.png": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png 3\nb.png 1\n", "line 2: there is no image"),
        ("a.pgn 3\na.png 1\n", "line 1: no image file"),
        ("a.png 3\na.png\n", "line 2: the file name or the label is missing"),
        ("a.png\na.png 3\n", "line 2: more cells"),
        ("a.png 3\na.png 4\n", "line 2: a.png has another label on line 1"),
        ("a.png 3\nc.png n/a\nd.png 1\n", "line 2: the label is 'n/a'"),
        ("a.png,3,4\n", "line 1: cannot tell which column"),
        (",file\n0,a.png\n", "line 2: cannot tell which column"),
        ("my cat.heic cat\na.png dog\n", "line 1: no image file"),
        ("b.heic\na.png\n", "line 1: no image file"),
        ("a.png,\nc.png,1\n", "line 2: more cells"),
        ("a.png cat\nc.png cat\nd.png Cat\n", "line 3: the label is 'Cat', but 'cat' on line 1"),
        ("a.png 3\n" + "x" * 300 + ".png 1\n", "line 2: there is no image"),
        ("3\n4\n", "names no image file"),
    ],
)
def test_a_broken_label_list_is_explained(tmp_path, text, message):
    (draw(tmp_path, "a.png", "c.png", "d.png") / "list.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        len(Dataset.from_images(tmp_path / "list.txt"))


@pytest.mark.parametrize(
    ("text", "labels"),
    [("a.png 2.5\nb.png 4.0\n", [2.5, 4]), ("#f00,a.png\n#0f0,b.png\n", ["#f00", "#0f0"])],
)
def test_labels_keep_their_kind(store, tmp_path, text, labels):
    (draw(tmp_path, "a.png", "b.png") / "list.txt").write_text(text)
    assert list(labels_by_id(store, Dataset.from_images(tmp_path / "list.txt")).values()) == labels


@pytest.mark.filterwarnings("error")
def test_damaged_exif_data_is_no_failure(tmp_path):
    Image.new("RGB", (4, 2)).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0")
    assert decode_image((tmp_path / "a.jpg").read_bytes(), tmp_path / "a.jpg").size == (4, 2)


def test_a_git_lfs_pointer_is_named(tmp_path):
    with pytest.raises(InputError, match="git lfs pull"):
        decode_image(b"version https://git-lfs.github.com/spec/v1\n", tmp_path / "a.jpg")


@pytest.mark.parametrize(
    ("mode", "colour", "name", "rgb"),
    [
        ("L", 7, "a.png", [7, 7, 7]),
        ("I;16", 0x8000, "a.png", [128, 128, 128]),
        ("CMYK", (0, 255, 255, 0), "a.tiff", [255, 0, 0]),
        ("RGBA", (1, 2, 3, 4), "a.png", [1, 2, 3]),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, colour, name, rgb):
    Image.new(mode, (1, 1), colour).save(tmp_path / name)
    assert np.asarray(decode_image((tmp_path / name).read_bytes(), tmp_path / name)).tolist() == [[rgb]]


def test_an_image_is_turned_upright_and_decoded_once(store, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = draw(tmp_path / "val", "a.jpg") / "a.jpg"
    Image.new("RGB", (4, 2)).save(path, exif=exif)
    moved = store.open(Dataset.from_images(shutil.copytree(path.parent, tmp_path / "moved")))
    samples = store.open(Dataset.from_images(path.parent))
    for _ in range(2):
        (batch,) = samples.batches([0], 1)
        assert (batch.inputs.shape, batch.inputs.dtype) == ((1, 4, 2, 3), "uint8")
        assert batch.metas == [{"index": 0, "id": "a.jpg", "path": path, "size": (2, 4)}]
        path.unlink(missing_ok=True)
    assert samples.fingerprint([0]) == moved.fingerprint([0])


def test_imagenet_preprocess_crops_the_centre_and_normalises():
    pixels = np.arange(4 * 8 * 3, dtype=np.uint8).reshape(4, 8, 3)
    expected = (pixels[1:3, 3:5] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    planes = imagenet_preprocess(resize=4, crop=2)(Image.fromarray(pixels))
    assert planes.dtype == "float32"
    np.testing.assert_allclose(planes, expected.transpose(2, 0, 1), atol=1e-6)
    np.testing.assert_allclose(
        imagenet_preprocess(resize=4, crop=2, layout="NHWC")(pixels), expected, atol=1e-6
    )


@pytest.mark.parametrize(
    "options", [{"crop": 300}, {"interpolation": "cubic"}, {"layout": "CHW"}, {"std": 1}]
)
def test_bad_preprocessing_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        imagenet_preprocess(**options)


def test_without_pillow_the_extra_is_named(store, tmp_path, monkeypatch):
    folder = draw(tmp_path / "val", "a.png")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(InputError, match="the extra `images`"):
        labels_by_id(store, Dataset.from_images(folder))


def test_the_encoding_applies_to_the_label_list_and_the_class_file(tmp_path):
    (tmp_path / "кот.png").touch()
    (tmp_path / "list.txt").write_bytes("кот.png кот\n".encode("cp1251"))
    (tmp_path / "classes.txt").write_bytes("\n".join(["пёс", "кот"]).encode("cp1251"))
    source = Dataset.from_images(
        tmp_path / "list.txt", classes=tmp_path / "classes.txt", encoding="cp1251"
    )._open()
    assert (source.id(0), source.read(0).label) == ("кот.png", 1)
