"""Reads a language model's logits: which tokens they are for, and their log-probabilities."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Arrays

IDS, MASK, LABELS = "input_ids", "attention_mask", "labels"
_BERT_MASK = "input_mask"
_BLOCK_VALUES = 1 << 20
_SUM_ERROR = 0.02
# A probability that was rounded to 0 would make a score infinite.
_LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Tokens:
    """The tokens that a model read, with a row for each sample. Get them from `Tokens.among`."""

    ids: NDArray[Any]
    mask: NDArray[np.bool_]
    """False for padding."""
    labels: NDArray[Any] | None = None
    """The samples' key `labels`, as transformers takes it."""

    def of_sample(self, row: int) -> Tokens:
        return Tokens(self.ids[row], self.mask[row], None if self.labels is None else self.labels[row])

    @classmethod
    def among(cls, inputs: Arrays, outputs: Arrays) -> Tokens | None:
        """A model that tokenises returns its tokens. Else they are `input_ids`, or the only input."""
        for arrays in (outputs, inputs):
            others = [values for name, values in inputs.items() if name not in (MASK, LABELS, "position_ids")]
            ids = arrays.get(IDS, others[0] if arrays is inputs and len(others) == 1 else None)
            if ids is not None and ids.dtype.kind in "iu" and ids.ndim == 2:
                mask = arrays.get(MASK, arrays.get(_BERT_MASK))
                return cls(
                    ids,
                    mask != 0 if mask is not None and mask.shape == ids.shape else np.ones(ids.shape, bool),
                )
        return None


def blocks(rows: NDArray[Any]) -> Iterator[slice]:
    """Parts of a matrix that are small enough to take to float64."""
    step = max(1, _BLOCK_VALUES // rows.shape[-1])
    return (slice(start, start + step) for start in range(0, len(rows), step))


def are_probabilities(rows: NDArray[Any]) -> bool:
    return bool(rows.min() >= 0 and np.allclose(rows.sum(axis=-1, dtype=np.float64), 1, atol=_SUM_ERROR))


def log_probabilities(rows: NDArray[Any], *, of_probabilities: bool) -> NDArray[np.float64]:
    values = rows.astype(np.float64)
    if of_probabilities:
        values = np.log(np.maximum(values, _LEAST_PROBABILITY))
    values -= values.max(axis=-1, keepdims=True)
    values -= np.log(np.exp(values).sum(axis=-1, keepdims=True))
    return values
