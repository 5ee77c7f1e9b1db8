"""Tells an embedding from the scores of classes. Its largest coordinate is no answer."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.measure import logits

_OF_CLASSES = re.compile(r"logit|prob|score|class|softmax", re.IGNORECASE)
_OF_EMBEDDINGS = re.compile(r"embed|\bembs?\b|hidden|feat|pool|vector|latent|repr|descriptor", re.IGNORECASE)
# Layers have widths such as 128, 384 and 768. Counts of classes rarely do, and vocabularies are larger.
_USUAL_WIDTHS = range(64, 8193, 32)
_LENGTH_ERROR = 0.002


@dataclass
class EmbeddingSigns:
    """What the reference's values of one output have shown so far."""

    width: int = 0
    are_probabilities: bool = True
    have_unit_length: bool = True

    def add(self, reference: NDArray[Any], axis: int) -> None:
        rows = np.moveaxis(reference, axis, -1)
        self.width = rows.shape[-1]
        if reference.dtype.kind != "f":
            self.are_probabilities = self.have_unit_length = False
        self.are_probabilities = self.are_probabilities and logits.are_probabilities(rows)
        self.have_unit_length = self.have_unit_length and bool(
            np.allclose(np.linalg.norm(rows.astype(np.float32), axis=-1), 1, atol=_LENGTH_ERROR)
        )

    def reason(self, name: str, *, classes_expected: bool) -> str | None:
        """Why the output counts as an embedding, if it does. A mere width yields to what the user expects."""
        words = name.replace("_", " ")
        if not self.width or self.are_probabilities or _OF_CLASSES.search(words):
            return None
        if _OF_EMBEDDINGS.search(words):
            return "name"
        if self.have_unit_length:
            return "unit length"
        return f"width of {self.width}" if self.width in _USUAL_WIDTHS and not classes_expected else None
