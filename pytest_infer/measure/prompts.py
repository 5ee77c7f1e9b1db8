"""Chooses the prompts that generations are timed on."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.text_generator import Prompt
from pytest_infer.datasets.sources.base import is_chat
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InputError, Unsupported

DEFAULT_TOKENS = 32
_TIMED_PROMPTS = 32
_OWN_FIELDS = {"max_completion_tokens", "max_tokens", "messages", "model", "n", "prompt", "stream"}
_BUILT_IN = "Write a long story about a lighthouse keeper who finds a map in a bottle."


@dataclass(frozen=True)
class Prompts:
    """What one `generate()` asks of a model."""

    texts: Sequence[str]
    """Each as `Prompt` writes it."""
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


def choose_prompts(
    runner: Runner, given: object, max_tokens: int, streams: int, fields: Mapping[str, Any] = {}
) -> Prompts:
    """Those given, else the dataset's, else one of our own. It adds notes to the runner's."""
    require_one_prompt(runner)
    if given is not None:
        is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        prompts = list(given) if is_list else [given]  # type: ignore[call-overload]
        return Prompts(
            checked_prompts([prompts] if is_chat(prompts) else prompts, fields), max_tokens, streams
        )
    if (samples := runner.samples()) is None:
        runner.notes.append("generated from one built-in prompt; give the test dataset=, or pass prompts")
        return Prompts(checked_prompts([_BUILT_IN], fields), max_tokens, streams)
    count = runner.settings.samples
    indices = [index for (index,) in samples.timing_order(1, count).first(count or _TIMED_PROMPTS)]
    if not count and len(samples) > len(indices):
        runner.notes.append(
            f"generated from {len(indices)} of {len(samples)} prompts, of all lengths; samples= sets that"
        )
    return Prompts(checked_prompts(samples.prompts(indices), fields), max_tokens, streams, indices)


def require_one_prompt(runner: Runner) -> None:
    if (batch := runner.spec.batch) != 1:
        raise Unsupported(
            f"A request has one prompt, so generating has no batch size of {batch}. Use batches=[1], and "
            "concurrency= for several requests at once."
        )


def checked_prompts(prompts: Sequence[object], fields: Mapping[str, Any], subject: str = "") -> list[str]:
    """Each text or chat with these fields, as `Prompt` writes it. `subject` is for an error."""
    if not prompts:
        raise InputError("There are no prompts. Give at least one.")
    texts = []
    for number, prompt in enumerate(prompts, 1):
        try:
            if not (is_chat(prompt) or (isinstance(prompt, str) and prompt.strip())):
                raise TypeError
            texts.append(
                str(Prompt(str(prompt) if isinstance(prompt, str) else list(map(dict, prompt)), fields))
            )
        except (TypeError, ValueError):
            raise InputError(
                f"{subject or f'Prompt {number}'} is {prompt!r:.60}. Give each prompt as text that is not "
                'empty, or as messages such as [{"role": "user", "content": "Hello"}], or name a file of '
                "them with the marker's dataset=."
            ) from None
    return texts


def checked_fields(request: object) -> dict[str, Any]:
    """The further fields of each request, from `request=`."""
    try:
        fields = json.loads(json.dumps({} if request is None else request, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError('request= must be a dict of JSON values, such as {"stop": ["."]}.')
    if ours := sorted(fields.keys() & _OWN_FIELDS):
        raise InputError(
            f"request= cannot set {', '.join(ours)}. Use max_tokens=, the prompts and the option model."
        )
    return fields
