"""Chooses the prompts that generations are timed on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InputError, Unsupported

DEFAULT_TOKENS = 32
_TIMED_PROMPTS = 32
_BUILT_IN = "Write a long story about a lighthouse keeper who finds a map in a bottle."


@dataclass(frozen=True)
class Prompts:
    """What one `generate()` asks of a model."""

    texts: Sequence[str]
    max_tokens: int
    streams: int = 1
    indices: Sequence[int] | None = None
    """Their positions in the dataset, if they are its samples."""

    @property
    def batches(self) -> list[Arrays]:
        """The texts in the form in which another revision records its inputs."""
        return [{"prompt": np.array(text, object)} for text in self.texts]


def texts_in(batches: Sequence[Arrays]) -> list[str]:
    return [str(batch["prompt"].item()) for batch in batches]


def choose_prompts(runner: Runner, given: object, max_tokens: int, streams: int) -> Prompts:
    """Those given, else the dataset's, else one of our own. It adds notes to the runner's."""
    if (batch := runner.spec.batch) != 1:
        raise Unsupported(
            f"A request has one prompt, so generating has no batch size of {batch}. Use batches=[1], and "
            "concurrency= for several requests at once."
        )
    if given is not None:
        return Prompts(_checked(given), max_tokens, streams)
    if (samples := runner.samples()) is None:
        runner.notes.append("generated from one built-in prompt; give the test dataset=, or pass prompts")
        return Prompts([_BUILT_IN], max_tokens, streams)
    count = runner.settings.samples
    indices = [index for (index,) in samples.timing_order(1, count).first(count or _TIMED_PROMPTS)]
    if not count and len(samples) > len(indices):
        runner.notes.append(
            f"generated from {len(indices)} of {len(samples)} prompts, of all lengths; samples= sets that"
        )
    return Prompts(_checked(samples.texts(indices)), max_tokens, streams, indices)


def _checked(given: object) -> list[str]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    prompts = list(given) if is_list else [given]  # type: ignore[call-overload]
    if not prompts:
        raise InputError("There are no prompts. Give at least one.")
    for number, prompt in enumerate(prompts, 1):
        if not (isinstance(prompt, str) and prompt.strip()):
            raise InputError(
                f"Prompt {number} is {prompt!r:.60}. Give each prompt as text that is not empty, or name a "
                "file of them with the marker's dataset=."
            )
    return list(map(str, prompts))
