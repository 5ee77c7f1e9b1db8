"""Prepares samples for a classifier or an embedder of transformers, with that model's own processor."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.fingerprint import digest
from pytest_infer.datasets.imagenet import as_image, decode_image
from pytest_infer.datasets.sources.base import TEXT_COLUMNS, is_image
from pytest_infer.datasets.sources.label_list import IMAGE_NAME
from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.models import model_files
from pytest_infer.models.model import Model
from pytest_infer.models.pretrained import TOKENISER_FILES, Task, settings_in, task_of
from pytest_infer.storage.text import fold, unreadable

# These are the columns of the usual datasets of sentence pairs, in the order that their models take them.
_PAIRS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("text1", "text2"), ("text_a", "text_b")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("question", "passage"), ("query", "passage"), ("query", "document")),
)
_PROBE = "Zürich's 12 QUICK foxes, unquestionably, jumped over Łódź and 東京!"


def processor_for(model: Model) -> Processor | None:
    """None unless the model is an encoder of transformers. With a pipeline, that prepares the samples."""
    if model.pipeline or (task := task_of(model.path)) is None:
        return None
    folder = model_files.locate(model.path)
    stamps = tuple((file.name, file.stat().st_mtime_ns) for file in folder.iterdir() if file.is_file())
    return _processor(folder, task, stamps)


@cache
def _processor(folder: Path, task: Task, stamps: object) -> Processor:
    return Processor(folder, task)


class Processor:
    """An encoder's tokeniser or image processor, and its classes. It is loaded for the first sample."""

    def __init__(self, folder: Path, task: Task) -> None:
        self.task, self._folder = task, folder
        self._config = settings_in(folder / "config.json")
        names = {} if task is Task.TEXT_EMBEDDER else self._config.get("id2label") or {}
        self.classes = [str(names[number]) for number in sorted(names, key=int)]
        self._datasets: WeakKeyDictionary[Dataset, Dataset] = WeakKeyDictionary()

    def applied_to(self, dataset: Dataset) -> Dataset:
        """The dataset with this as its last step. What the user's `preprocess` gives as arrays stays so."""
        if dataset not in self._datasets:
            own, label = dataset._preprocess, dataset._arguments.get("label", "label")
            table = dataset._arguments.get("path")

            def preprocess(sample: Any) -> Any:
                value = own(sample) if own else sample
                if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping):
                    return self._encoded(value[0], label, table), value[1]
                return self._encoded(value, label, table)

            self._datasets[dataset] = Dataset._make(
                dataset._kind,
                preprocess,
                dataset._collate or self._padded,
                dataset._label_offset,
                **dataset._arguments,
            )
        return self._datasets[dataset]

    def batch_of(self, given: Any) -> Any:
        """Turns `inputs=` into arrays, if it is a text or an image, or a list of those."""
        items = given if isinstance(given, list | tuple) else [given]
        if not items or not all(isinstance(each, str) or is_image(each) for each in items):
            return given
        return self._padded([self._encoded(each, None, None) for each in items])

    def prepares_like(self, other: Processor) -> bool:
        """True if both turn a sample into the same arrays."""
        if (is_for_images := self.task is Task.IMAGE_CLASSIFIER) != (other.task is Task.IMAGE_CLASSIFIER):
            return False
        pixels = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
        ours, theirs = (
            each._encoded(pixels if is_for_images else _PROBE, None, None) for each in (self, other)
        )
        return all(digest(ours[name]) == digest(theirs[name]) for name in ours.keys() & theirs.keys())

    def _encoded(self, sample: Any, label: str | None, table: Path | None) -> Any:
        if isinstance(sample, Mapping):
            if "input_ids" in sample or "pixel_values" in sample:
                return {
                    name: cell for name, cell in sample.items() if name != label and not isinstance(cell, str)
                }
            sample = {
                fold(str(name)): cell for name, cell in sample.items() if fold(str(name)) != fold(label or "")
            }
        if self.task is Task.IMAGE_CLASSIFIER:
            if getattr(sample, "dtype", np.uint8) != np.uint8:
                return {"pixel_values": sample}
            return {
                "pixel_values": self._loaded(_image_in(sample, table), return_tensors="np")["pixel_values"][0]
            }
        texts = _texts_in(sample, may_be_pair=self.task is Task.TEXT_CLASSIFIER)
        if self._embedder.get("do_lower_case"):
            texts = [text.lower() for text in texts]
        texts = [self._prompt + texts[0], *texts[1:]]
        return dict(self._loaded(*texts, truncation=bool(self._most_tokens), max_length=self._most_tokens))

    def _padded(self, samples: list[Any]) -> Any:
        if self.task is not Task.IMAGE_CLASSIFIER:
            return dict(
                self._loaded.pad(samples, return_tensors="np", padding=len(samples) > 1, verbose=False)
            )
        if len({sample["pixel_values"].shape for sample in samples}) > 1:
            raise InputError(
                "The model's processor leaves images of different sizes. Use batch 1, or resize them."
            )
        return {"pixel_values": np.stack([sample["pixel_values"] for sample in samples])}

    @cached_property
    def _embedder(self) -> dict[str, Any]:
        return settings_in(self._folder / "sentence_bert_config.json")

    @cached_property
    def _prompt(self) -> str:
        settings = settings_in(self._folder / "config_sentence_transformers.json")
        return str((settings.get("prompts") or {}).get(settings.get("default_prompt_name"), ""))

    @cached_property
    def _most_tokens(self) -> int | None:
        positions = self._config.get("max_position_embeddings") or 0
        # RoBERTa's kind keeps two of its positions for padding.
        positions -= (
            2 if any(kind in self._config.get("model_type", "") for kind in ("roberta", "mpnet")) else 0
        )
        bounds = (self._embedder.get("max_seq_length") or self._loaded.model_max_length, positions)
        return min((each for each in bounds if 0 < each < 10**9), default=None)

    @cached_property
    def _loaded(self) -> Any:
        # Its threads would compete with an engine that is being timed.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        transformers = import_optional(
            "transformers",
            "transformers",
            extra="transformers",
            needed_by=self._folder.name,
            error=InputError,
        )
        is_for_images = self.task is Task.IMAGE_CLASSIFIER
        kind = "image processor" if is_for_images else "tokeniser"
        files = ("preprocessor_config.json", "processor_config.json") if is_for_images else TOKENISER_FILES
        # transformers would make an empty tokeniser, which turns every word into the unknown token.
        if not any((self._folder / name).is_file() for name in files):
            raise InputError(f"{self._folder} has no {kind}. Add it with its save_pretrained().")
        try:
            if is_for_images:
                from transformers.models.auto.image_processing_auto import AutoImageProcessor

                return AutoImageProcessor.from_pretrained(self._folder, trust_remote_code=False)
            tokeniser = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(
                f"The model's {kind} does not load: {' '.join(str(error).split())[:400]}"
            ) from None
        # On the left, padding would shift the positions of a text's tokens.
        tokeniser.padding_side = "left" if self._config.get("model_type") == "xlnet" else "right"
        if tokeniser.pad_token is None:
            tokeniser.pad_token_id = self._config.get("pad_token_id") or tokeniser.eos_token_id
        tokeniser.deprecation_warnings["Asking-to-pad-a-fast-tokenizer"] = True
        return tokeniser


def _texts_in(sample: Any, *, may_be_pair: bool) -> Sequence[str]:
    """A sample's text, or its two texts."""
    if isinstance(sample, Mapping):
        cells = {name: cell for name, cell in sample.items() if isinstance(cell, str)}
        pairs = [pair for pair in _PAIRS if cells.keys() >= set(pair)]
        named = [(name,) for name in TEXT_COLUMNS if name in cells] or [(name,) for name in cells]
        if len(choices := pairs or named) == 1 and (may_be_pair or not pairs):
            return [cells[name] for name in choices[0]]
        raise InputError(
            f"The sample has the columns {list(sample)}, and nothing says which is the model's text. Return "
            'it from preprocess=, as in lambda row: row["review"]. For a pair of texts, return both.'
        )
    texts = sample.tolist() if isinstance(sample, np.ndarray) else sample
    texts = [texts] if isinstance(texts, str) else texts
    if (
        isinstance(texts, list | tuple)
        and 0 < len(texts) <= 1 + may_be_pair
        and all(isinstance(each, str) for each in texts)
    ):
        return texts
    raise InputError(
        f"The model takes texts, and the sample is a {type(sample).__name__}. Return a text from "
        f"preprocess=, or a dict with input_ids."
    )


def _image_in(sample: Any, table: Path | None) -> Any:
    """A sample's image. A file that it names starts at its table's folder."""
    if isinstance(sample, Mapping):
        cells = [cell for cell in sample.values() if is_image(cell)] or [
            cell for cell in sample.values() if isinstance(cell, str | Path) and IMAGE_NAME.search(str(cell))
        ]
        if len(cells) != 1:
            raise InputError(
                f"The sample has the columns {list(sample)}, and not exactly one image. Return the image "
                f"from preprocess=."
            )
        (sample,) = cells
    if isinstance(sample, str | Path):
        path = (table.parent if table else Path()) / sample
        try:
            return decode_image(path.read_bytes(), path)
        except OSError as error:
            raise unreadable(path, error) from None
    return decode_image(sample, Path("the sample")) if isinstance(sample, bytes) else as_image(sample)
