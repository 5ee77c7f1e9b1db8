"""A causal language model in the format of transformers, with its tokeniser."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.text_generator import Answer, Prompt, Request, TextGenerator
from pytest_infer.backends.torch.network import Arguments, Matched, Network, Tensors
from pytest_infer.backends.torch.pretrained import import_transformers, load_weights
from pytest_infer.errors import EngineError, InputError
from pytest_infer.models.pretrained import TOKENISER_FILES

_MAX_LOGITS_BYTES = 2 * 10**9


def _require_causal(transformers: Any, folder: Path) -> None:
    """transformers would load an encoder or a speech model as a causal one, with a head of random weights."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as with_images,
    )

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"transformers cannot read this model's config.json: {str(error).splitlines()[0]} A model that "
            "brings its own code has to be wrapped in a .py model."
        ) from None
    kinds = config.architectures or [causal.get(config.model_type, config.model_type)]
    # One that also sees images is saved under that class, and its language model loads by itself.
    has_language_model = config.model_type in causal and with_images.get(config.model_type) in kinds
    if set(kinds).isdisjoint(causal.values()) and not has_language_model:
        raise InputError(
            f"This model is a {kinds[0]}, which is not a causal language model, a classifier or an embedder. "
            "Give model= a function that returns the module, or wrap it in a .py model."
        )


class LanguageModel(Network, TextGenerator):
    """It takes texts or token ids, and it generates greedily, past any end-of-text token."""

    caches_prompts = False

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        transformers = import_transformers()
        _require_causal(transformers, folder)
        module = load_weights(transformers.AutoModelForCausalLM, folder, dtype)
        parameters = inspect.signature(module.forward).parameters
        super().__init__(module.to(device).eval(), list(parameters.values()))
        self._device = device
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._takes_positions = "position_ids" in parameters
        self._context_tokens = getattr(module.config.get_text_config(), "max_position_embeddings", None)
        self._tokeniser = None
        if any((folder / name).is_file() for name in TOKENISER_FILES):
            self._tokeniser = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def tokenised(self, inputs: Arrays) -> Arrays | None:
        """`input_ids` and `attention_mask`, padded on the right. None if the inputs are no text."""
        first = next(iter(inputs.values()), np.empty(0))
        if len(inputs) != 1 or first.dtype.kind not in "OU":
            if not any(values.dtype.kind in "iu" for values in inputs.values()):
                raise InputError(
                    "A language model takes texts or token ids. Give the test a dataset= of texts, such as a "
                    ".txt file with one on each line, or pass inputs=."
                )
            return None
        rows = [self._ids_of(Prompt(str(text)), 0) for text in first.ravel()]
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        if (size := mask.size * self.module.get_input_embeddings().num_embeddings * 4) > _MAX_LOGITS_BYTES:
            raise InputError(
                f"The logits of {len(rows)} texts of up to {lengths.max()} tokens would take "
                f"{size / 1e9:.1f} GB, and the limit is {_MAX_LOGITS_BYTES // 10**9} GB. Split the texts, "
                "or lower the batch."
            )
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}

    def arguments(self, tensors: Tensors, matched: Matched | None = None) -> Arguments:
        """Positions count from each text's own first token, as in `generate` of transformers."""
        args, kwargs = super().arguments(tensors, matched)
        mask = tensors.get("attention_mask")
        if (
            self._takes_positions
            and mask is not None
            and "position_ids" not in tensors
            and not mask[:, 0].all()
        ):
            kwargs["position_ids"] = (mask.long().cumsum(-1) - 1).clamp(min=0)
        return args, kwargs

    def stream(self, request: Request) -> Iterator[int]:
        return self._tokens(self._ids_of(request.prompt, request.max_tokens), request.max_tokens)

    def answer(self, request: Request) -> Answer:
        ids = self._ids_of(request.prompt, 1)
        most = min(request.max_tokens, (self._context_tokens or 2**31) - len(ids))
        assert self._tokeniser is not None
        stated = getattr(self.module.generation_config, "eos_token_id", None)
        ends = {self._tokeniser.eos_token_id, *(stated if isinstance(stated, list) else [stated])}
        tokens = list(takewhile(lambda token: token not in ends, self._tokens(ids, most)))
        return Answer(str(self._tokeniser.decode(tokens, skip_special_tokens=True)), len(tokens) == most)

    def _tokens(self, prompt_ids: list[int], count: int) -> Iterator[int]:
        ids, cache = torch.tensor([prompt_ids], device=self._device), None
        for _ in range(count):
            with torch.inference_mode():
                outputs = self.module(input_ids=ids, past_key_values=cache, use_cache=True, **self._last_only)
                best, ids = outputs.logits[:, -1].max(dim=-1, keepdim=True)
            if (cache := getattr(outputs, "past_key_values", None)) is None:
                raise InputError("This model keeps no past_key_values. Generate with it in a .py model.")
            # Reading the value also waits for a GPU.
            if not best.isfinite().item():
                raise EngineError(
                    "The model's logits are not finite. Check whether this precision overflows."
                )
            yield int(ids)

    def text_of(self, tokens: Sequence[Any]) -> str:
        assert self._tokeniser is not None
        return str(self._tokeniser.decode(list(tokens)))

    def _ids_of(self, prompt: Prompt, further_tokens: int) -> list[int]:
        if self._tokeniser is None:
            raise InputError("This model's folder has no tokeniser. Add it with its save_pretrained().")
        is_chat = bool(prompt.fields) or not isinstance(prompt.content, str)
        if is_chat and not self._tokeniser.chat_template:
            raise InputError("This model has no chat template, so give it texts, and no request=.")
        text = str(prompt.content)
        if is_chat:
            text = self._tokeniser.apply_chat_template(
                prompt.messages, tokenize=False, add_generation_prompt=True, **prompt.fields
            )
        # A template has its own first token.
        is_templated = is_chat or text.startswith(self._tokeniser.bos_token or ())
        ids: list[int] = self._tokeniser(text, verbose=False, add_special_tokens=not is_templated)[
            "input_ids"
        ]
        if not ids:
            raise InputError(f"The text {text!r:.60} has no tokens. Take it out of the dataset.")
        if self._context_tokens and len(ids) + further_tokens > self._context_tokens:
            further = f", {further_tokens} more are to be generated" if further_tokens else ""
            raise InputError(
                f"The text {text[:40]!r}... has {len(ids)} tokens{further}, and the model takes "
                f"{self._context_tokens}. Shorten it, or split it into several samples."
            )
        return ids
