"""The perplexity of a language model, over all the tokens that it was to predict."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.errors import InputError
from pytest_infer.measure import logits
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import as_numbers

TOKENS = "\0tokens"
"""The key under which a sample's meta holds its `Tokens`, while it is being scored."""
_IGNORED = -100
_MAX_NATS = 700


class Perplexity(Tally):
    offers = ("perplexity",)

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._nats, self._counts = array("d"), array("q")

    def add_sample(self, prediction: Any, label: Any, meta: Mapping[str, Any]) -> None:
        """As in transformers, a key `labels` is shifted by one, and so are labels that are the tokens."""
        if TOKENS not in meta:
            self.add(prediction, label)
            return
        ids, mask, keyed = meta[TOKENS].ids, meta[TOKENS].mask, meta[TOKENS].labels
        is_keyed = keyed is not None and keyed.shape == ids.shape
        labels = keyed if is_keyed else np.asarray(label)
        is_one_row = np.ndim(prediction) == 1
        if labels.dtype.kind not in "iu" or not (labels.ndim or is_one_row):
            # Whatever else labels the text, such as its class, has no part in this.
            labels = ids
        if labels.shape != ids.shape:
            self.add(prediction, labels)
        elif is_keyed or ((labels == ids) | (labels == _IGNORED) | ~mask).all():
            # The first token of a text has nothing before it, even where padding comes first.
            self.add(
                prediction,
                np.append(np.where(mask[1:] & mask[:-1], labels[1:].astype(np.int64), _IGNORED), _IGNORED),
            )
        else:
            self.add(prediction, np.where(mask, labels.astype(np.int64), _IGNORED))

    def add(self, prediction: Any, label: Any) -> None:
        """`label` has the token that each position is to predict."""
        cure = "Choose the logits with output=, or return [positions, vocabulary] from postprocess=."
        rows = np.atleast_2d(as_numbers(prediction, "The prediction", cure, infinities=True))
        if (targets := np.atleast_1d(label)).dtype.kind not in "iu":
            raise InputError(
                "Its tokens are not known. Give the model an input named input_ids, have it return one, or "
                "label each position with the token that comes next."
            )
        if rows.ndim != 2 or rows.dtype.kind != "f" or targets.shape != rows.shape[:1]:
            raise InputError(
                f"The prediction has shape {list(rows.shape)}, for {targets.size} tokens. {cure}"
            )
        scored = np.flatnonzero(targets != _IGNORED)
        if ((targets[scored] < 0) | (targets[scored] >= rows.shape[1])).any():
            raise InputError(
                f"A token lies outside the {rows.shape[1]} that the prediction has. Use the model's own "
                f"tokeniser, and {_IGNORED} for a position that does not count. {cure}"
            )
        are_probabilities = logits.are_probabilities(rows)
        self._nats.append(0)
        for block in logits.blocks(rows[: len(scored)]):
            self._add_nats(rows[scored[block]], targets[scored[block]], are_probabilities)
        self._counts.append(len(scored))

    def _add_nats(self, rows: NDArray[Any], targets: NDArray[Any], are_probabilities: bool) -> None:
        logs = logits.log_probabilities(rows, of_probabilities=are_probabilities)
        self._nats[-1] -= float(logs[np.arange(len(rows)), targets].sum())

    def finish(self, scores: Scores) -> None:
        if not any(self._counts):
            raise InputError("perplexity has nothing to score: it takes a text of at least two tokens.")
        if not sum(self._nats) / sum(self._counts) < _MAX_NATS:
            raise InputError(
                "perplexity is infinite: the model rules out a token of the text. Check its masks."
            )
        scores.add("perplexity", SampleValues.of("perplexity", self._nats, self._counts))
