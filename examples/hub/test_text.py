"""Does a sentence encoder still sort messages by topic in int8, and does int8 pay off?"""

import functools

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from pytest_infer import Dataset

# The commit is pinned, so that the model cannot change under the test.
REPO, COMMIT = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
TOPICS = {
    "cooking": "Cooking, recipes and food",
    "sport": "Sport, games and athletes",
    "weather": "The weather forecast",
    "computers": "Computers and software",
}


@functools.cache
def tokenizer():
    loaded = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json", revision=COMMIT))
    loaded.no_padding()
    return loaded


def tokenize(row):
    """A sample of its own length, and that length as meta for `embedding`."""
    ids = tokenizer().encode(row["text"]).ids
    return ids, {"tokens": len(ids)}


def pad(samples):
    """Pads a batch to its longest sample."""
    longest = max(map(len, samples))
    ids = np.array([np.pad(sample, (0, longest - len(sample))) for sample in samples])
    return {"input_ids": ids, "attention_mask": ids != 0, "token_type_ids": np.zeros_like(ids)}


def embedding(outputs, meta):
    """The mean over the sample's own tokens, without the padding, at length 1."""
    mean = outputs["last_hidden_state"][: meta["tokens"]].mean(axis=0)
    return mean / np.linalg.norm(mean)


pytestmark = pytest.mark.infer(
    model=f"hf://{REPO}@{COMMIT}/onnx/model.onnx",
    dataset=Dataset.from_table("messages.tsv", preprocess=tokenize, collate=pad),
)


# Dynamic quantisation takes its scales from the whole batch, so each batch size is scored.
@pytest.mark.infer(precisions=["fp32", "int8"], batches=[1, 8])
@pytest.mark.infer_limits(min_f1_macro=0.9, min_qps=10)
def test_topics(infer, infer_batch):
    def embed(text):
        ids, meta = tokenize({"text": text})
        outputs = infer.run(pad([ids] * infer_batch))
        return embedding({name: values[0] for name, values in outputs.items()}, meta)

    topics = {name: embed(description) for name, description in TOPICS.items()}

    def nearest_topic(outputs, meta):
        message = embedding(outputs, meta)
        return max(topics, key=lambda name: topics[name] @ message)

    infer.accuracy("f1_macro", postprocess=nearest_topic)
    infer.benchmark()


# What int8 gains depends on the CPU. Once you know yours, add min_speedup=.
@pytest.mark.infer(precisions=["int8"], batches=[8])
@pytest.mark.infer_limits(min_cosine=0.9)
def test_encoder_int8(infer):
    infer.agreement(postprocess=embedding)
    infer.compare(precision="fp32")
