"""Serves a dataset as batches, preprocessing each sample at most once a run."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import heapq
import numbers
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pytest_infer.datasets.collate import Inputs, as_inputs, stack
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.fingerprint import SampleDigest, digest, names_paths, sample_digest
from pytest_infer.datasets.named_files import NamedFiles
from pytest_infer.datasets.sample_cache import DICT_TYPES, SampleCache
from pytest_infer.datasets.sources.arrays import ArraySource
from pytest_infer.datasets.sources.base import RawSample, Source, chat_in, is_chat
from pytest_infer.datasets.sources.images import ImageFiles
from pytest_infer.datasets.timing_order import TimingOrder
from pytest_infer.errors import InputError
from pytest_infer.results.measurement import HASH_BYTES
from pytest_infer.storage import frames
from pytest_infer.storage.text import composed

# A prepared sample is a dict with the keys "inputs", "label" and "meta". Its record adds "digest".
_Parts = dict[str, Any]
_FINGERPRINT_DIGITS = 16
_VOID = 255
_FEWEST_TO_TIME, _MOST_TO_HASH, _MOST_VALUES_TO_HASH = 256, 4096, 10**7


@dataclass(frozen=True)
class Batch:
    """The inputs for one call of a model, with each sample's label and meta."""

    inputs: Inputs
    """The inputs always have the full batch size. A short last batch repeats its last sample."""
    count: int
    """How many samples are real, which is the length of `labels` and `metas`."""
    labels: list[Any]
    metas: list[dict[str, Any]]
    stacked: bool = True
    """True if each array has the samples on its first axis. A user's `collate` may put them anywhere."""


class Samples:
    """An opened dataset, which serves preprocessed batches. Get one from `SampleStore.open`."""

    def __init__(self, dataset: Dataset, cache: SampleCache) -> None:
        self._source = source = dataset._open()
        self.name: str = source.name
        self.labelled: bool = source.labelled
        self._preprocess, self._collate = dataset._preprocess, dataset._collate
        self.label_offset = dataset._label_offset
        self.class_names = {number + self.label_offset: name for number, name in source.class_names.items()}
        """What the data itself calls the classes that its labels number."""
        self.has_user_code = self._preprocess is not None or self._collate is not None
        self._cache = cache if self._preprocess is not None or source.slow else None
        self._unencodable: dict[int, _Parts] = {}
        self._named = NamedFiles(source.folder)
        self._digests: dict[int, SampleDigest] = {}
        self._fingerprints: dict[bytes, str] = {}
        self._hashes: dict[bytes, str] = {}
        self._timing_orders: dict[object, TimingOrder] = {}
        self._release = weakref.finalize(self, _release, source, cache)

    def __len__(self) -> int:
        return len(self._source)

    def subset(self, count: int | None, among: int = 0) -> list[int]:
        """A fixed, scattered choice of positions. A larger subset contains every smaller one.

        `among` keeps to the first samples, as if the dataset had that length.
        """
        positions = range(among or len(self))
        if count is None or count >= len(positions):
            return list(positions)
        # A hash, unlike a random generator, cannot change with a library's version.
        return sorted(heapq.nsmallest(count, positions, key=_rank))

    def timing_pool(self, batch: int, scored: int | None, among: int = 0) -> list[int]:
        """The samples that timed ones are chosen from. `scored` is the count that the test scores, if set."""
        most = min(self._source.most_sized, max(scored, _FEWEST_TO_TIME) if scored else len(self))
        return self.subset(max(most, 8 * batch), among)

    def timing_order(self, batch: int, scored: int | None, among: int = 0) -> TimingOrder:
        """The batches that stand for the dataset in a timing."""
        if (key := (batch, scored, among or len(self))) not in self._timing_orders:
            pool, source = self.timing_pool(*key), self._source
            sizes = dict(zip(pool, source.sizes(pool), strict=True))
            # Shuffling by name or by content gives the same batches whatever the dataset's order is.
            if source.has_file_names:
                tags = [hashlib.sha256(source.id(index).encode(errors="replace")).digest() for index in pool]
            elif (
                len(pool) <= _MOST_TO_HASH and sum(sizes.values()) <= _MOST_VALUES_TO_HASH and not source.slow
            ):
                tags = self._short_hashes(pool)
            else:
                tags = list(map(_rank, pool))
            shuffled = [index for _, index in sorted(zip(tags, pool, strict=True))]
            self._timing_orders[key] = TimingOrder.of(shuffled, sizes, batch)
        return self._timing_orders[key]

    def set_timing_order(self, batch: int, scored: int | None, order: TimingOrder) -> None:
        """Takes another side's order for the same samples, so that the two sides' batches correspond."""
        self._timing_orders[batch, scored, len(self)] = order

    def _short_hashes(self, indices: Sequence[int]) -> list[bytes]:
        try:
            data = base64.b64decode(self.hashes(indices))
        except InputError:
            # Only a comparison needs samples that can be hashed.
            return list(map(_rank, indices))
        return [data[start : start + HASH_BYTES] for start in range(0, len(data), HASH_BYTES)]

    def ids(self, indices: Sequence[int]) -> list[str]:
        return [self._source.id(index) for index in indices]

    def raw_labels(self, indices: Sequence[int]) -> list[Any]:
        """The labels as the source has them, without `label_offset`."""
        if isinstance(source := self._source, ArraySource):
            return source.labels(indices)
        return [source.read(index).label for index in indices]

    def columns(self, index: int) -> Mapping[str, Any]:
        """The named parts of a raw sample, such as a row's cells. Empty if it has none."""
        content = self._source.read(index).content
        return content if isinstance(content, Mapping) else {}

    def decoded(self, index: int) -> tuple[Any, str | None]:
        """A sample as `preprocess` gets it, and its text if it has one."""
        sample = self._source.decode(self._source.read(index))[0]
        return sample, self._source.text(sample)

    def prompts(self, indices: Sequence[int]) -> list[Any]:
        return [self.question(index)[0] for index in indices]

    def question(self, index: int) -> tuple[Any, Any, dict[str, Any]]:
        """A sample's text or chat messages, after any `preprocess`, with its label and its meta."""
        raw = self._source.read(index)
        value, meta = self._source.decode(raw)
        if self._preprocess is not None:
            value, meta = self._preprocessed(index, value, meta)
        if (prompt := chat_in(value) or self._source.text(value)) is None:
            raise InputError(
                f"Sample {self._source.id(index)} of {self.name} is not a prompt. Give texts, or rows with a "
                "column 'prompt', 'text' or 'messages', or return the text from preprocess=."
            )
        return prompt, raw.label, {"index": index, "id": self._source.id(index), **meta}

    def batches(self, indices: Sequence[int], size: int, *, as_text: bool = False) -> Iterator[Batch]:
        """With `as_text`, a sample that has a text and no `preprocess` gives that, and not its numbers."""
        for start in range(0, len(indices), size):
            chosen = [int(index) for index in indices[start : start + size]]
            texts = self._texts(chosen, size) if as_text and self._preprocess is None else None
            inputs, labels, metas = texts or self._slice(chosen, size) or self._gather(chosen, size)
            if self.label_offset and self.labelled:
                labels = [self._shift(label, index) for label, index in zip(labels, chosen, strict=True)]
            if mixed := self._source.labels_in_both_forms:
                labels = [composed(x) if isinstance(x, str) and composed(x) in mixed else x for x in labels]
            metas = [
                {"index": index, "id": self._source.id(index), **meta}
                for index, meta in zip(chosen, metas, strict=True)
            ]
            yield Batch(inputs, len(chosen), labels, metas, stacked=self._collate is None)

    def fingerprint(self, indices: Sequence[int]) -> str:
        """A hash of the raw samples and their labels, the same on any machine and in any folder.

        It covers the content of the files that samples name, and the order of columns and keys where the
        model's input can depend on it.
        """
        key = digest(np.asarray(indices, np.int64))
        if key not in self._fingerprints:
            self._fingerprints[key] = self._hashed(self._digests_of(list(map(int, indices))))
        return self._fingerprints[key]

    def hashes(self, indices: Sequence[int]) -> str:
        """A short hash of each raw sample with its label, as `ScoredOn.hashes` has them.

        Unlike the fingerprint, it leaves out `label_offset` and the order of keys.
        """
        key, source = digest(np.asarray(indices, np.int64)), self._source
        if key not in self._hashes:
            if isinstance(source, ArraySource):
                digests = list(source.row_digests(indices, self._digest_of_cell))
            else:
                found = list(self._sample_digests(indices))
                digests = [self._with_files(each.unordered or each.content, each.files) for each in found]
                digests = [hashlib.sha256(each).digest() for each in digests]
                # This spares the fingerprint from reading every sample again.
                self._fingerprints[key] = self._hashed(self._with_files(e.content, e.files) for e in found)
            self._hashes[key] = base64.b64encode(b"".join(each[:HASH_BYTES] for each in digests)).decode()
        return self._hashes[key]

    def has_fingerprint(self, indices: Sequence[int], stored: str | None, oldest_version: int) -> bool:
        """True if these samples have a stored fingerprint, which is of that version or a later one."""
        if stored is None or stored == self.fingerprint(indices):
            return stored is not None
        if oldest_version > 1:
            return False
        # Version 1 covers neither named files nor the order of keys.
        source, indices = self._source, list(map(int, indices))
        if isinstance(source, ArraySource):
            return stored == self._hashed([source.digest(indices)])
        return stored == self._hashed(
            digest((source.identity(raw), raw.label)) for raw in map(source.read, indices)
        )

    def _hashed(self, digests: Iterable[bytes]) -> str:
        hasher = hashlib.sha256(digest(self.label_offset))
        for each in digests:
            hasher.update(each)
        return hasher.hexdigest()[:_FINGERPRINT_DIGITS]

    def _digests_of(self, indices: Sequence[int]) -> Iterator[bytes]:
        source = self._source
        if isinstance(source, ArraySource) and not any(
            names_paths(item, self._named) for item in source.non_numbers(indices)
        ):
            yield source.digest(indices)
            return
        yield from (self._with_files(each.content, each.files) for each in self._sample_digests(indices))

    def _sample_digests(self, indices: Sequence[int]) -> Iterator[SampleDigest]:
        for index in indices:
            yield self._known_digest(index) or self._digest(index, self._source.read(index))

    def _digest_of_cell(self, cell: object) -> bytes:
        if type(cell) in (int, float):
            return b"%r;" % cell
        found = sample_digest(cell, (), self._named)
        return self._with_files(found.content, found.files)

    def _with_files(self, content: bytes, files: Sequence[str]) -> bytes:
        return b"".join([content, *map(self._named.digest, files)])

    def _known_digest(self, index: int) -> SampleDigest | None:
        """The digest that this process or another took before it preprocessed the sample."""
        if index in self._digests or self._cache is None or isinstance(self._source, ArraySource):
            return self._digests.get(index)
        if isinstance(self._source, ImageFiles):
            # An image names no files, so its record need not be read.
            content = self._cache.digest(index)
            return SampleDigest(content) if content else None
        if (record := self._cache.get(index)) is not None:
            content, unordered, *files = record["digest"]
            self._digests[index] = SampleDigest(bytes.fromhex(content), files, bytes.fromhex(unordered))
        return self._digests.get(index)

    def _texts(self, indices: list[int], size: int) -> tuple[Inputs, list[Any], list[Any]] | None:
        source = self._source
        raws = [source.read(index) for index in indices]
        values, metas = zip(*map(source.decode, raws), strict=True)
        if None in (texts := list(map(source.text, values))):
            return None
        return (
            np.array(texts + texts[-1:] * (size - len(texts)), object),
            [raw.label for raw in raws],
            list(metas),
        )

    def _slice(self, indices: list[int], size: int) -> tuple[Inputs, list[Any], list[Any]] | None:
        source = self._source
        if not isinstance(source, ArraySource) or self._preprocess is not None or self._collate is not None:
            return None
        inputs = source.take(indices + indices[-1:] * (size - len(indices)))
        return None if inputs is None else (inputs, source.labels(indices), [{}] * len(indices))

    def _gather(self, indices: list[int], size: int) -> tuple[Inputs, list[Any], list[Any]]:
        samples = self._fetch(indices)
        padding = size - len(indices)
        values, ids = [sample["inputs"] for sample in samples], self.ids(indices)
        if self._collate is None:
            inputs = stack(values + values[-1:] * padding, ids + ids[-1:] * padding)
        else:
            # Each repeat is a copy, because collate may pad or pop in place.
            values += [as_inputs(values[-1], ids[-1]) for _ in range(padding)]
            where = f"collate, on the batch that starts at sample {ids[0]} of {self.name}"
            inputs = as_inputs(_call(self._collate, values, where), f"The result of {where},")
        return inputs, [sample["label"] for sample in samples], [sample["meta"] for sample in samples]

    def _fetch(self, indices: list[int]) -> list[_Parts]:
        cache = self._cache
        if cache is None:
            return [self._prepare(index, self._source.read(index)) for index in indices]
        found = [self._load(cache, index) for index in indices]
        with contextlib.nullcontext() if all(found) else cache.writing():
            # Another worker may have stored a sample while this one waited.
            return [
                sample or self._load(cache, index) or self._store(cache, index)
                for sample, index in zip(found, indices, strict=True)
            ]

    def _load(self, cache: SampleCache, index: int) -> _Parts | None:
        record = cache.get(index)
        if record is None:
            return None
        sample: _Parts = record | self._unencodable.get(index, {})
        if "inputs" not in sample or "meta" not in sample:
            return None
        if "label" not in sample:
            sample["label"] = self._source.read(index).label
            self._unencodable.setdefault(index, {})["label"] = sample["label"]
        return sample

    def _store(self, cache: SampleCache, index: int) -> _Parts:
        raw = self._source.read(index)
        # The digest comes first, because preprocess may change the sample in place.
        hashes = SampleDigest(b"") if isinstance(self._source, ArraySource) else self._digest(index, raw)
        sample = self._prepare(index, raw)
        record: _Parts = {"digest": [hashes.content.hex(), hashes.unordered.hex(), *hashes.files]}
        unencodable = {}
        for part, value in sample.items():
            try:
                record[part] = frames.exact(value, DICT_TYPES)
            except (TypeError, RecursionError):
                unencodable[part] = value
        if (
            "inputs" in record
            and (cache.digest(index) or cache.put(index, record, hashes.content))
            and unencodable
        ):
            self._unencodable[index] = unencodable
        return sample

    def _prepare(self, index: int, raw: RawSample) -> _Parts:
        value, meta = self._source.decode(raw)
        where = f"sample {self._source.id(index)} of {self.name}"
        if self._preprocess is None:
            inputs = as_inputs(self._source.default_input(value, index), f"With no preprocess, {where}")
        else:
            value, meta = self._preprocessed(index, value, meta)
            inputs = as_inputs(value, f"The result of preprocess, on {where},")
        return {"inputs": inputs, "label": raw.label, "meta": meta}

    def _preprocessed(self, index: int, value: Any, meta: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        assert self._preprocess
        value = _call(
            self._preprocess, value, f"preprocess, on sample {self._source.id(index)} of {self.name}"
        )
        has_meta = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)
        return (value[0], {**meta, **value[1]}) if has_meta and not is_chat(value) else (value, meta)

    def _digest(self, index: int, raw: RawSample) -> SampleDigest:
        source, preprocessed, collated = self._source, self._preprocess is not None, self._collate is not None
        sample = (source.identity(raw), raw.label)
        if isinstance(source, ImageFiles):
            found = SampleDigest(digest(sample))
        else:
            orders = source.orders(raw, preprocessed=preprocessed, collated=collated)
            found = sample_digest(sample, orders, self._named)
        if self._cache is not None:
            self._digests[index] = found
        return found

    def _shift(self, label: Any, index: int) -> Any:
        if isinstance(label, numbers.Real):
            return (label.item() if isinstance(label, np.generic) else label) + self.label_offset
        if isinstance(label, np.ndarray) and label.dtype.kind in "iu":
            classes = label.astype(np.int64)
            # In a mask, these pixels are void under any numbering.
            is_void = (classes < 0) | ((classes == _VOID) & (classes.max(initial=0) == _VOID))
            return classes + self.label_offset * ~(is_void & (label.ndim > 1))
        raise InputError(
            f"label_offset= needs numbers, but sample {self._source.id(index)} of {self.name} has the "
            f"label {label!r}. Number the labels, or leave label_offset= out."
        )


class SampleStore:
    """The opened datasets of one process. `folder` is where their preprocessed samples are cached."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A dataset that nothing else refers to drops out, which closes and deletes its files.
        self._opened: weakref.WeakKeyDictionary[Dataset, Samples] = weakref.WeakKeyDictionary()
        self._samples: weakref.WeakSet[Samples] = weakref.WeakSet()

    def open(self, dataset: Dataset, shared_name: str | None = None) -> Samples:
        """Processes that give the same `shared_name` share their preprocessed samples."""
        if dataset not in self._opened:
            stem = uuid.uuid4().hex if shared_name is None else digest(shared_name).hex()[:32]
            cache = SampleCache(self._folder / f"samples-{stem}", shared=shared_name is not None)
            self._opened[dataset] = samples = Samples(dataset, cache)
            self._samples.add(samples)
            dataset._length = len(samples)
        return self._opened[dataset]

    def close(self) -> None:
        for samples in list(self._samples):
            samples._release()
        for dataset in self._opened:
            dataset._length = None
        self._opened.clear()


def _release(source: Source, cache: SampleCache) -> None:
    source.close()
    cache.close()


def _rank(index: int) -> bytes:
    return hashlib.sha256(b"%d" % index).digest()


def _call(function: Callable[[Any], Any], argument: Any, where: str) -> Any:
    try:
        return function(argument)
    except Exception as error:
        if sys.version_info >= (3, 11):
            error.add_note(f"Raised in {where}.")
        raise
