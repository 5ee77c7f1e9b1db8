"""Loads a folder of transformers: any model's weights, and the module of a classifier or an embedder."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.models.pretrained import Task, architecture_of, settings_in
from pytest_infer.wording import listed

_Pool = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
# Each takes the tokens' states, and a mask with one column. Padding is on the right.
_POOLS: dict[str, _Pool] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, torch.finfo(torch.float16).min).amax(1),
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1),
    "lasttoken": lambda states, mask: (states * mask * (mask.cumsum(1) == mask.sum(1, True))).sum(1),
}
_OLDER_NAMES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
_WRAP_IT = "Give model= a function that returns the module, or wrap it in a .py model."


def import_transformers() -> Any:
    transformers = import_optional(
        "transformers", "transformers", extra="transformers", needed_by="This model", error=InputError
    )
    transformers.logging.disable_progress_bar()
    return transformers


def load_weights(kind: Any, folder: Path, dtype: torch.dtype, unused: tuple[str, ...] = ()) -> Any:
    """Loads a class of transformers. Only the weights whose names start with `unused` may be absent."""
    try:
        module, found = kind.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except ValueError as error:
        raise InputError(
            f"transformers cannot load this model: {str(error).splitlines()[0]} {_WRAP_IT}"
        ) from None
    if missing := sorted(name for name in found["missing_keys"] if not name.startswith(unused)):
        raise InputError(
            f"This model's files lack the weights {listed(missing, 3)}, which would be random. "
            "Save the whole model again with save_pretrained()."
        )
    return module


def open_encoder(folder: Path, task: Task) -> torch.nn.Module:
    transformers = import_transformers()
    if task is Task.TEXT_EMBEDDER:
        return Embedder(load_weights(transformers.AutoModel, folder, torch.float32, ("pooler.",)), folder)
    # Some kinds of model have two classes for one task, with different heads.
    kind = getattr(transformers, architecture_of(folder), transformers.AutoModel)
    if kind is transformers.AutoModel:
        raise InputError(f"This release of transformers has no {architecture_of(folder)}. {_WRAP_IT}")
    module = load_weights(kind, folder, torch.float32)
    module.config.use_cache = module.config.output_hidden_states = False
    return module


class Embedder(torch.nn.Module):
    """An encoder, and after it the pooling and the further modules that sentence-transformers saved."""

    def __init__(self, encoder: torch.nn.Module, folder: Path) -> None:
        super().__init__()
        self.encoder, self.head = encoder, torch.nn.Sequential()
        self._modes = ["mean"]
        for each in settings_in(folder / "modules.json").values():
            kind, place = each["type"].rpartition(".")[2], folder / each["path"]
            if kind == "Pooling":
                self._modes = _pooling_modes(place)
            elif kind == "Normalize":
                self.head.append(_UnitLength())
            elif kind == "Dense" and (place / "model.safetensors").is_file():
                self.head.append(_dense(place))
            elif kind != "Transformer":
                raise InputError(
                    f"This embedder has a module {kind}, which cannot be run from its files. {_WRAP_IT}"
                )

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        mask = attention_mask[..., None].to(states.dtype)
        return {"embedding": self.head(torch.cat([_POOLS[mode](states, mask) for mode in self._modes], 1))}


class _UnitLength(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=1)


def _pooling_modes(folder: Path) -> list[str]:
    settings = settings_in(folder / "config.json")
    chosen = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "mode_" in key and on]
    chosen = [_OLDER_NAMES.get(name, name) for name in chosen]
    # The older form has a switch for each mode, and joins their results in this order.
    stated = settings.get("pooling_mode") or sorted(chosen, key=[*_POOLS, *chosen].index)
    modes = [stated] if isinstance(stated, str) else list(stated)
    if not modes or not _POOLS.keys() >= set(modes) or settings.get("include_prompt") is False:
        raise InputError(
            f"This embedder's {folder.name}/config.json is absent, or does not pool the whole text by one of "
            f"{', '.join(_POOLS)}. {_WRAP_IT}"
        )
    return modes


def _dense(folder: Path) -> torch.nn.Module:
    from safetensors.torch import load_file

    settings, weights = settings_in(folder / "config.json"), load_file(folder / "model.safetensors")
    linear = torch.nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): each for name, each in weights.items()})
    activation = getattr(torch.nn, settings.get("activation_function", "Tanh").rpartition(".")[2])
    return torch.nn.Sequential(linear, activation())
