"""Has a language model answer a dataset's prompts, so that `accuracy()` can score the texts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np

from pytest_infer.datasets.samples import Batch, Samples
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.measure.prompts import checked_prompts, require_one_prompt
from pytest_infer.measure.scores.accuracy import Metric, Scorer
from pytest_infer.measure.scores.base import Scores

OUTPUT = "text"
"""The name under which `postprocess` gets an answer."""
_DEFAULT_TOKENS = 256
_OF_TEXTS = ("exact_match", "squad_f1", "wer", "cer")


@dataclass(frozen=True)
class Answering:
    """What one `accuracy()` says about generated answers."""

    metrics: Sequence[Metric]
    output: str | None
    max_tokens: int | None
    fields: Mapping[str, Any]

    def applies(self, engine: LoadedEngine, samples: Samples) -> bool:
        """True if answers are to be scored, and not the outputs of a call, such as logits."""
        if self.max_tokens or self.fields:
            return True
        if not engine.generates or self.output not in (None, OUTPUT) or "perplexity" in self.metrics:
            return False
        if engine.info.only_generates:
            return True
        has_own_metrics = bool(self.metrics) and all(map(callable, self.metrics))
        wants_texts = any(each in _OF_TEXTS for each in self.metrics) or (
            has_own_metrics and isinstance(samples.raw_labels([0])[0], str)
        )
        # The call of a .py model may give texts itself, as for speech.
        return wants_texts and engine.info.takes_text

    def score(
        self,
        runner: Runner,
        engine: LoadedEngine,
        samples: Samples,
        new_scorer: Callable[[], Scorer],
        indices: Sequence[int],
    ) -> tuple[Scores, int]:
        """Scores the samples at `indices`. Also returns a checksum of the answers."""
        require_one_prompt(runner)
        most, crc, cut = self.max_tokens or _DEFAULT_TOKENS, 0, 0
        with closing(new_scorer()) as scorer:
            for done, index in enumerate(indices, 1):
                content, label, meta = samples.question(index)
                (prompt,) = checked_prompts([content], self.fields, f"The prompt of sample {meta['id']}")
                text, is_cut = engine.answer(prompt, most)
                crc, cut = crc32(ascii(text).encode(), crc), cut + is_cut
                scorer.add(Batch({}, 1, [label], [meta]), {OUTPUT: np.array([text.strip()], object)})
                runner.session.progress.count("answered", done, len(indices), "samples")
            scores = scorer.finish()
        if cut:
            scores.notes.append(
                f"{cut} of {len(indices)} answers were cut at {most} tokens; max_tokens= sets that"
            )
        return scores, crc
