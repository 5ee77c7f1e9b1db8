"""Tells what a model in the format of transformers is for, from its small files alone."""

from __future__ import annotations

import os
import re
from enum import Enum
from pathlib import Path
from typing import Any

from pytest_infer.errors import InputError
from pytest_infer.models import hub
from pytest_infer.storage import json_text

TOKENISER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
# sentence-transformers takes the mean of such an encoder's tokens, unless the folder says otherwise.
_PLAIN_ENCODER = re.compile(r"(?i)\w*(bert|mpnet|electra)\w*Model")


class Task(Enum):
    """What an encoder is for. A model that generates text is none of these."""

    TEXT_CLASSIFIER = "a text classifier"
    IMAGE_CLASSIFIER = "an image classifier"
    TEXT_EMBEDDER = "a text embedder"


def is_pretrained(path: Path | str) -> bool:
    """True for a whole repository on the hub, and for a folder that transformers saved."""
    if isinstance(path, str):
        return path.startswith(hub.SCHEME) and not hub.HubFile.parse(path).file
    return os.path.isfile(path / "config.json") and not os.path.exists(path / "saved_model.pb")  # noqa: PTH110, PTH113


def task_of(path: Path | str) -> Task | None:
    """None for any other model, and for one that cannot be read, which loading it explains."""
    try:
        return _task_in(described(path)) if is_pretrained(path) else None
    except InputError:
        return None


def described(path: Path | str) -> Path:
    """A folder that has the model's config.json. Of a repository, no weights are downloaded."""
    return hub.download_description(path) if isinstance(path, str) else path


def architecture_of(folder: Path) -> str:
    """The name of the model's class. It is empty if the folder does not say."""
    kinds = settings_in(folder / "config.json").get("architectures")
    return str(kinds[0]) if isinstance(kinds, list) and kinds else ""


def settings_in(file: Path) -> dict[str, Any]:
    """The keys of one of a model's JSON files, or its items by position. It is empty for an absent file."""
    try:
        content = json_text.loads(file.read_bytes())
        return dict(content) if isinstance(content, dict) else {str(at): x for at, x in enumerate(content)}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read ({error}). Save the model again.") from None


def _task_in(folder: Path) -> Task | None:
    kind = architecture_of(folder)
    if kind.endswith("ForSequenceClassification"):
        return Task.TEXT_CLASSIFIER
    if "ForImageClassification" in kind:
        return Task.IMAGE_CLASSIFIER
    if _PLAIN_ENCODER.fullmatch(kind) and not re.search("LMHead|Hubert|Wav2|Vis", kind):
        return Task.TEXT_EMBEDDER
    return Task.TEXT_EMBEDDER if (folder / "modules.json").is_file() else None
