"""Classifiers and embedders of transformers run with no glue, and agree with transformers itself."""

import json

import pytest
from prerequisites import require_module

from pytest_infer import InputError
from pytest_infer.cli.main import main
from pytest_infer.measure.scores.named_classes import label_columns

SAVED = """
    import json, os, torch, transformers as t
    from pathlib import Path
    from PIL import Image

    torch.manual_seed(0)
    WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a b c d e".split()
    TOKENISER = t.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    SIZES = dict(vocab_size=10, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    SIZES |= dict(intermediate_size=8, max_position_embeddings=16, initializer_range=1.0)
    NAMES = {0: "dog", 1: "cat", 2: "Bird"}
    TEXT = t.BertForSequenceClassification(t.BertConfig(**SIZES, id2label=NAMES)).eval()
    for folder, module in (("text", TEXT), ("embedder", TEXT.bert)):
        module.save_pretrained(folder)
        TOKENISER.save_pretrained(folder)
    os.makedirs("embedder/1_Pooling", exist_ok=True)
    save = lambda path, content: Path(path).write_text(json.dumps(content))
    save("embedder/1_Pooling/config.json", dict(pooling_mode_cls_token=False, pooling_mode_max_tokens=True))
    save("embedder/modules.json", [dict(path="1_Pooling", type="Pooling"), dict(path="2", type="Normalize")])
    rng = np.random.default_rng(0)
    TEXTS = [" ".join(rng.choice(WORDS[5:], n)) for n in rng.integers(1, 30, 21)]

    def tokens(*texts):
        return TOKENISER(*texts, return_tensors="pt", truncation=True, max_length=16)

    def answer(*texts):
        return NAMES[int(TEXT(**tokens(*texts)).logits.argmax())].upper()

    ROWS = Dataset.from_samples([{"id": "x", "Sentence": text, "label": answer(text)} for text in TEXTS])
    PAIRS = Dataset.from_samples([{"hypothesis": "a", "premise": x, "label": answer(x, "a")} for x in TEXTS])

    @pytest.mark.infer(model="text", dataset=ROWS, backends=["torch", "cpu"], batches=[4])
    def test_text(infer):
        assert infer.accuracy().top1 == 1
        assert infer.agreement().cosine > 0.9999
        infer.benchmark()

    @pytest.mark.infer(model="text", dataset=PAIRS, batches=[4])
    def test_pairs(infer):
        assert infer.accuracy().top1 == 1

    @pytest.mark.infer(model="text", dataset=Dataset.from_samples([{"title": "a", "body": "b", "label": 0}]))
    def test_two_columns_are_no_guess(infer):
        with pytest.raises(InputError, match="nothing says which is the model's text"):
            infer.accuracy()

    @pytest.mark.infer(model="embedder", dataset=Dataset.from_samples([(x, x) for x in TEXTS[:4] * 2]))
    @pytest.mark.infer(backends=["torch", "cpu"])
    def test_embedder(infer):
        alone = [TEXT.bert(**tokens(text))[0].amax(1).detach() for text in TEXTS]
        expected = torch.nn.functional.normalize(torch.cat(alone)).numpy()
        np.testing.assert_allclose(infer.run(TEXTS)["embedding"], expected, atol=1e-4)
        assert infer.accuracy().mrr == 1

    SMALL = t.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label=NAMES)
    IMAGE = t.ResNetForImageClassification(SMALL)
    IMAGE.eval().save_pretrained("image")
    save("image/preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": 16})
    for n, colour in enumerate(rng.integers(0, 256, (9, 3))):
        pixels = torch.tensor(colour / 127.5 - 1).float()[None, :, None, None].expand(1, 3, 16, 16)
        os.makedirs(folder := f"val/{NAMES[int(IMAGE(pixels).logits.argmax())]}", exist_ok=True)
        Image.new("RGB", (30 + n, 20), tuple(colour.tolist())).save(f"{folder}/{n}.png")

    @pytest.mark.infer(model="image", dataset="val", batches=[2])
    def test_images(infer):
        assert infer.accuracy().top1 == 1
"""


def test_saved_folders(suite):
    require_module("transformers")
    suite.test(SAVED)
    suite.run().assert_outcomes(passed=7)


def test_the_hubs_distilbert_has_its_published_score(suite, shared):
    require_module("transformers")
    suite.test(f"""
        @pytest.mark.infer(
            model="hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            dataset="{shared}/data/sst2/dev.tsv",
            batches=[2],
        )
        def test_sst2(infer):
            infer.accuracy()
    """)
    (row,) = suite.run().results
    assert row["metrics"]["top1"] == pytest.approx(794 / 872)


@pytest.mark.parametrize(
    ("classes", "names", "labels", "columns"),
    [
        (["NEGATIVE", "POSITIVE"], {}, [1, "negative"], [1, 0]),
        (
            ["contradiction", "neutral", "entailment"],
            dict(enumerate(["entailment", "neutral"])),
            [0, 1],
            [2, 1],
        ),
        (["negative", "positive"], {0: "neg", 1: "pos"}, [0, 1], [0, 1]),
        (["tench, Tinca tinca", "great white shark"], {0: "great_white_shark", 1: "tench"}, [0, 1], [1, 0]),
        (["tench", "goldfish"], {0: "n01440764", 1: "n01443537"}, [0, 1], [0, 1]),
        (["1", "2", "3"], {}, [1, 3], [0, 2]),
    ],
)
def test_labels_find_their_columns(classes, names, labels, columns):
    assert list(map(label_columns(classes, names), labels)) == columns


@pytest.mark.parametrize("names", [{0: "cats", 1: "dogs"}, {0: "bird", 1: "cat"}, {0: "n01440764"}])
def test_classes_that_cannot_be_matched_are_refused(names):
    with pytest.raises(InputError, match="nothing says which is which"):
        label_columns(["dog", "cat"], names)


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        ("BertForSequenceClassification", "columns text and label"),
        ("ViTForImageClassification", "a folder for each class"),
        ("MPNetModel", "matching texts share a label"),
        ("GPT2LMHeadModel", "infer.generate("),
        ("BertForMaskedLM", None),
        ("T5ForConditionalGeneration", None),
    ],
)
def test_init_writes_the_test_of_each_kind(tmp_path, kind, written):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [kind]}))
    main(["init", str(tmp_path), "-o", str(target := tmp_path / "test_it.py")])
    assert written in target.read_text() if written else not target.exists()
