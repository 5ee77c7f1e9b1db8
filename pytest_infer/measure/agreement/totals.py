"""The running sums that compare one output with the reference's."""

from __future__ import annotations

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.measure import logits
from pytest_infer.measure.agreement.class_axis import Shape, class_axis
from pytest_infer.measure.agreement.distributions import Distributions
from pytest_infer.measure.agreement.embeddings import EmbeddingSigns
from pytest_infer.measure.agreement.small_values import SmallValues
from pytest_infer.measure.logits import Tokens
from pytest_infer.measure.similarity import similarity

# Keeps an error of exactly 1000 in its own decade, however the logarithm rounds.
_LOG_ROUNDING = 1e-12
NUMBERS = "fiub"


@dataclass
class Totals:
    """The running sums of one output."""

    sums: NDArray[Any] = field(default_factory=lambda: np.zeros(4))
    """The arguments of `similarity`."""
    small: SmallValues = field(default_factory=SmallValues)
    error_sum: float = 0.0
    error_max: float = 0.0
    values: int = 0
    rows: int = 0
    same_rows: int = 0
    labels: int = 0
    """How many values are text, whole numbers or booleans, of which only equal ones agree."""
    same_labels: int = 0
    worst_sample: tuple[float, str] | None = None
    """The lowest cosine of one sample, and that sample's id."""
    decades: Counter[int] = field(default_factory=Counter)
    """How many values differ by at most 10 to this power, and by more than a tenth of that."""
    distributions: Distributions = field(default_factory=Distributions)
    signs: EmbeddingSigns = field(default_factory=EmbeddingSigns)
    has_vectors: bool = False
    """True once a sample has had more than one value, and so a direction for a cosine to compare."""
    of_tokens: bool = False
    """True for a language model's logits, in which padding does not count."""
    by_sample: defaultdict[str, array[float]] = field(default_factory=lambda: defaultdict(lambda: array("d")))
    """For each metric, one sample's row after another, as the metric's formula takes them."""

    def add_text(self, actual: NDArray[Any], reference: NDArray[Any], sample: str) -> None:
        """Takes the logits of one text's own tokens, a part at a time, since they can take gigabytes."""
        self.of_tokens, before = True, self.sums.copy()
        self.has_vectors = True
        self._add_token_rows(actual, reference, ("top1_agreement", "kl_divergence"))
        for block in logits.blocks(actual):
            self._add_numbers(actual[block], reference[block], ())
        self._note_worst([similarity(*self.sums - before)["cosine"]], [sample])
        self._keep_energies((self.sums - before)[1:])

    def add(
        self,
        actual: NDArray[Any],
        reference: NDArray[Any],
        inputs: Sequence[Shape],
        ids: Sequence[str],
        tokens: Tokens | None,
    ) -> None:
        """`ids` are those of the samples, if the values can be split among them."""
        if actual.dtype.kind != "f" and reference.dtype.kind != "f":
            same = np.asarray(actual == reference)
            self.labels += same.size
            self.same_labels += int(same.sum())
            self._keep_share("equal_share", same, ids)
        if actual.dtype.kind in NUMBERS:
            self._add_numbers(actual, reference, ids)
            axis = class_axis(actual.shape, inputs)
            same = np.empty(0) if axis is None else actual.argmax(axis) == reference.argmax(axis)
            self.has_vectors |= actual.size > max(1, len(ids))
            if axis is not None:
                self.signs.add(reference, axis)
            if axis == actual.ndim - 1 and actual.dtype.kind == "f":
                self._add_distributions(actual, reference, tokens)
        elif ids:
            self._note_worst(same.reshape(len(ids), -1).mean(axis=1), ids)
        self.rows += same.size
        self.same_rows += int(same.sum())
        self._keep_share("top1_agreement", same, ids)

    def _keep_share(self, metric: str, same: NDArray[Any], ids: Sequence[str]) -> None:
        if ids and same.size and not same.size % len(ids):
            for count in np.reshape(same, (len(ids), -1)).sum(axis=1).tolist():
                self.by_sample[metric].extend((count, same.size // len(ids)))

    def _keep_energies(self, energies: NDArray[Any]) -> None:
        for metric in ("cosine", "sqnr_db"):
            self.by_sample[metric].extend(energies.ravel().tolist())

    def _add_distributions(
        self, actual: NDArray[Any], reference: NDArray[Any], tokens: Tokens | None
    ) -> None:
        """An output holds logits of tokens if it has a row for each position, and a column for each id."""
        fits = tokens and actual.shape[:-1] == tokens.ids.shape and tokens.ids.max() < actual.shape[-1]
        self.of_tokens = bool(fits) and (self.of_tokens or not self.distributions.rows)
        ours, theirs = (each.reshape(-1, each.shape[-1]) for each in (actual, reference))
        self._add_token_rows(ours, theirs, ("kl_divergence",) if self.of_tokens else ())

    def _add_token_rows(
        self, actual: NDArray[Any], reference: NDArray[Any], of_one_sample: Sequence[str]
    ) -> None:
        """`of_one_sample` names the metrics that keep these rows as one sample's."""
        totals = self.distributions
        same, nats = totals.same_rows, totals.nats
        totals.add(actual, reference)
        amounts = {"top1_agreement": totals.same_rows - same, "kl_divergence": totals.nats - nats}
        for metric in of_one_sample:
            self.by_sample[metric].extend((amounts[metric], len(actual)))

    def _add_numbers(self, actual: NDArray[Any], reference: NDArray[Any], ids: Sequence[str]) -> None:
        ours, theirs = (
            np.nan_to_num(np.atleast_1d(each).astype(np.float64), posinf=0, neginf=0)
            for each in (actual, reference)
        )
        error = np.abs(ours - theirs)
        terms = np.stack([ours * theirs, np.square(ours), np.square(theirs), np.square(error)])
        by_sample = terms.reshape(4, len(ids) or 1, -1).sum(axis=2)
        self.sums += by_sample.sum(axis=1)
        self.small.add(terms, theirs)
        if ids:
            self._note_worst([similarity(*each)["cosine"] for each in by_sample.T], ids)
            self._keep_energies(by_sample[1:].T)
        self.error_sum += float(error.sum())
        self.error_max = max(self.error_max, float(error.max()))
        self.values += error.size
        if (unequal := error[(error > 0) & (error < math.inf)]).size:
            powers = np.ceil(np.log10(unequal) - _LOG_ROUNDING).astype(np.intp)
            lowest = int(powers.min())
            self.decades.update(dict(enumerate(np.bincount(powers - lowest).tolist(), lowest)))

    def _note_worst(self, cosines: Sequence[float] | NDArray[Any], ids: Sequence[str]) -> None:
        at = int(np.argmin(cosines))
        if self.worst_sample is None or cosines[at] < self.worst_sample[0]:
            self.worst_sample = float(cosines[at]), ids[at]

    def metrics(self, *, is_embedding: bool) -> dict[str, float]:
        """This output's metrics. Where its small values are lost, they give the cosine and `sqnr_db`."""
        metrics = {}
        if self.values:
            metrics = similarity(*self.sums)
            if lost := self.small.lost():
                metrics = {name: min(value, lost.metrics[name]) for name, value in metrics.items()}
            metrics |= {"max_abs_diff": self.error_max, "mean_abs_diff": self.error_sum / self.values}
        if self.values == 1:
            del metrics["cosine"]
        if self.distributions.rows and not is_embedding:
            metrics |= self.distributions.metrics()
        if self.rows and not (self.of_tokens or is_embedding):
            metrics["top1_agreement"] = self.same_rows / self.rows
        if self.labels:
            metrics["equal_share"] = self.same_labels / self.labels
        if self.worst_sample and self.values and self.has_vectors:
            metrics["worst_sample_cosine"] = self.worst_sample[0]
        return metrics

    @property
    def least_similar(self) -> tuple[float, str] | None:
        """`worst_sample`, unless its cosines were those of single numbers."""
        return self.worst_sample if self.has_vectors or not self.values else None

    def worst_value_closeness(self) -> float:
        """What the cosine of a vector would be with the largest error, at the values' usual size."""
        energy = float(self.sums[2]) / self.values
        return max(-1.0, 1 - self.error_max**2 / (2 * energy)) if energy else float(not self.error_max)

    def counts(self) -> dict[str, int]:
        counts = {"0": self.values - self.decades.total()}
        counts |= {f"{10.0**power:g}": self.decades[power] for power in sorted(self.decades)}
        return {end: count for end, count in counts.items() if count}
