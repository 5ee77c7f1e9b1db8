"""A PyTorch model's score is right, or its test fails and names the cause."""

from prerequisites import require_module

MODULES = """
    import torch

    class Dropping(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.dropout(x, 0.5)

    class Training(torch.nn.Sequential):
        def __init__(self):
            super().__init__(torch.nn.BatchNorm1d(8))

        def train(self, mode=True):
            return self

    class Detector(torch.nn.Module):
        def forward(self, images):
            assert torch.backends.mkldnn.conv.fp32_precision == "ieee"
            counts = [1 + int(each[0]) % 3 for each in images]
            return [
                {"boxes": each.repeat(n, 1), "scores": torch.ones(n), "labels": torch.arange(n)}
                for each, n in zip(images, counts)
            ]

    def detector():
        torch.backends.mkldnn.conv.fp32_precision = "bf16"
        return Detector()

    EYE = Dataset.from_arrays(np.eye(8, dtype="f"), np.arange(8))
    BOXES = [([n, 0, n + 9, 9], 1 + n % 3) for n in range(7)]
    PHOTOS = Dataset.from_samples(
        [(np.float32(box), {"boxes": [box] * n, "labels": list(range(n))}) for box, n in BOXES]
    )

    @pytest.mark.infer(dataset=EYE, batches=[8], models=[Dropping, Training])
    def test_refused(infer):
        with pytest.raises(InputError, match="two calls|still training"):
            infer.accuracy()

    @pytest.mark.infer(dataset=EYE, batches=[8], models=[Dropping, Training], options={"random": True})
    def test_allowed(infer):
        assert infer.accuracy().samples == 8

    @pytest.mark.infer(model=detector, dataset=PHOTOS, batches=[1, 2, 3])
    def test_boxes(infer):
        found = lambda outputs, meta: {name.partition(".")[2]: each for name, each in outputs.items()}
        assert infer.accuracy("map", postprocess=found).map == pytest.approx(1)
"""
PERPLEXITY = """
    import math, torch, transformers as t
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    torch.manual_seed(0)
    NET = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5))
    NET.eval().save_pretrained("lm")
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate("? <s> a b c".split())}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    t.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>").save_pretrained("lm")
    IDS, LATER = [1, 2, 3, 4], [-100, -100, 3, 4]

    @pytest.fixture
    def infer_dataset(sample):
        return Dataset.from_samples([sample])

    @pytest.mark.infer(model="lm")
    @pytest.mark.parametrize(("sample", "labels"), [
        ("<s> a b c", IDS),
        ({"input_ids": IDS, "labels": LATER}, LATER),
        ({"input_ids": [0, 0, *IDS], "attention_mask": [0, 0, 1, 1, 1, 1]}, IDS),
    ])
    def test_perplexity(infer, labels):
        loss = NET(torch.tensor([IDS]), labels=torch.tensor([labels])).loss.item()
        assert infer.accuracy("perplexity").perplexity == pytest.approx(math.exp(loss), rel=1e-4)
"""


def test_a_module_is_steady_and_its_detections_are_split_by_image(suite):
    require_module("torch")
    suite.test(MODULES)
    suite.run().assert_outcomes(passed=7)


def test_perplexity_is_that_of_transformers_however_the_tokens_come(suite):
    require_module("transformers")
    suite.test(PERPLEXITY)
    suite.run().assert_outcomes(passed=3)
