"""Recall at k and the mean reciprocal rank of embeddings, by their cosine."""

from __future__ import annotations

import re
import tempfile
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.errors import InputError
from pytest_infer.measure.scores.base import Scores, Tally
from pytest_infer.measure.scores.per_sample import SampleValues
from pytest_infer.measure.scores.predictions import as_numbers, plain, shown
from pytest_infer.storage import full_disk
from pytest_infer.wording import counted

_RECALL = re.compile(r"recall@([1-9][0-9]{0,3})")
_BLOCK_ROWS = 1024
# A match ranks below whatever is this near it, so that embeddings which are all alike score badly.
_TIE = 1e-6
_QUERY, _DOCUMENT = 1, 2
_ROLES = {None: _QUERY | _DOCUMENT, "query": _QUERY, "document": _DOCUMENT}

_Block = tuple[NDArray[np.intp], NDArray[np.float32]]


class Retrieval(Tally):
    """Samples match if they have the same label. The embeddings wait in a temporary file."""

    offers = ("recall@1", "recall@5", "mrr")

    @classmethod
    def gives(cls, name: str) -> bool:
        return name == "mrr" or _RECALL.fullmatch(name) is not None

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self._depths = {name: int(match[1]) for name in names if (match := _RECALL.fullmatch(name))}
        self._file: IO[bytes] | None = None
        self._width = 0
        self._numbers: dict[object, int] = {}
        self._groups, self._roles = array("q"), array("b")

    def add_sample(self, prediction: Any, label: Any, meta: Mapping[str, Any]) -> None:
        role = meta.get("role", meta.get("row", {}).get("role"))
        if (role := role.strip().lower() if isinstance(role, str) else role) not in tuple(_ROLES):
            raise InputError(f'Its role is {role!r:.60}. Give "query" or "document".')
        if self._roles and (role is None) != (self._roles[0] == _ROLES[None]):
            raise InputError("Only some samples have a role. Give one to each, or to none.")
        self._roles.append(_ROLES[role])
        self.add(prediction, label)

    def add(self, prediction: Any, label: Any) -> None:
        cure = "Return one vector for each sample from postprocess=, such as the mean of its tokens."
        vector = np.atleast_1d(as_numbers(prediction, "The prediction", cure).squeeze()).astype(np.float64)
        self._width = self._width or vector.size
        if vector.shape != (self._width,) or self._width < 2:
            raise InputError(f"The prediction has shape {list(vector.shape)}. {cure}")
        if not isinstance(group := plain(label), str | int | float):
            raise InputError(
                f"The label is {shown(label)}. Give one name or number, which its matches share."
            )
        self._groups.append(self._numbers.setdefault(group, len(self._numbers)))
        with full_disk.explained(full_disk.temporary_folder()):
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - `close` closes it.
            self._file.write((vector / (np.linalg.norm(vector) or 1)).astype(np.float32).tobytes())

    def finish(self, scores: Scores) -> None:
        groups, roles = np.array(self._groups), np.array(self._roles)
        is_query, is_document = ((roles & role) > 0 for role in (_QUERY, _DOCUMENT))
        matches = np.bincount(groups[is_document], minlength=len(self._numbers))[groups] - is_document
        if not (answerable := is_query & (matches > 0)).any():
            raise InputError(
                f"{self.names[0]} has nothing to score: no query shares its label with another sample. Give "
                "each query the label of the documents that answer it."
            )
        by_query = {name: np.zeros(len(groups)) for name in self.names}
        for queries in self._blocks(answerable):
            first_ranks, hits = self._search(queries, groups, is_document)
            found = {
                name: hits[:, :depth].sum(axis=1) / matches[queries[0]]
                for name, depth in self._depths.items()
            }
            for name, values in by_query.items():
                values[queries[0]] = 1 / first_ranks if name == "mrr" else found[name]
        for name, values in by_query.items():
            scores.add(name, SampleValues.of("retrieval", values, answerable))
        if lone := int((is_query & ~answerable).sum()):
            scores.notes.append(
                f"{self.names[0]} leaves out {counted(lone, 'query', 'queries')} with no match"
            )

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _search(
        self, queries: _Block, groups: NDArray[Any], is_document: NDArray[np.bool_]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """For each query: the rank of its first match, and which of its nearest documents are matches."""
        count, depth = len(queries[0]), max(self._depths.values(), default=1)
        best_match, ahead = np.full(count, -np.inf), np.zeros(count, np.int64)
        nearest, hits = np.empty((count, 0)), np.empty((count, 0), bool)
        for cosines, are_matches in self._cosines(queries, groups, is_document):
            best_match = np.maximum(best_match, np.where(are_matches, cosines, -np.inf).max(axis=1))
            nearest, hits = np.hstack([nearest, cosines]), np.hstack([hits, are_matches])
            if nearest.shape[1] > depth:
                kept = np.argpartition(-nearest, depth - 1, axis=1)[:, :depth]
                nearest, hits = np.take_along_axis(nearest, kept, 1), np.take_along_axis(hits, kept, 1)
        for cosines, are_matches in (
            self._cosines(queries, groups, is_document) if "mrr" in self.names else ()
        ):
            ahead += ((cosines > best_match[:, None]) & ~are_matches).sum(axis=1)
        return ahead + 1, np.take_along_axis(hits, np.argsort(-nearest, axis=1), 1)

    def _cosines(
        self, queries: _Block, groups: NDArray[Any], is_document: NDArray[np.bool_]
    ) -> Iterator[tuple[NDArray[Any], NDArray[np.bool_]]]:
        for positions, vectors in self._blocks(is_document):
            is_itself = queries[0][:, None] == positions
            are_matches = (groups[queries[0], None] == groups[positions]) & ~is_itself
            yield np.where(is_itself, -np.inf, queries[1] @ vectors.T - _TIE * are_matches), are_matches

    def _blocks(self, chosen: NDArray[np.bool_]) -> Iterator[_Block]:
        """The positions and the embeddings of these samples, a few at a time."""
        assert self._file
        for start in range(0, len(chosen), _BLOCK_ROWS):
            if (part := chosen[start : start + _BLOCK_ROWS]).any():
                self._file.seek(start * self._width * 4)
                vectors = np.frombuffer(self._file.read(len(part) * self._width * 4), np.float32)
                yield start + np.flatnonzero(part), vectors.reshape(len(part), -1)[part]
