"""How a suite names a model. Making a Model opens no file, so it costs nothing at import."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_infer.errors import InputError, suggest
from pytest_infer.models import calibrators, server_url
from pytest_infer.models.batch_axes import Stated
from pytest_infer.models.factory import Factory, is_factory
from pytest_infer.models.hub import SCHEME, HubFile
from pytest_infer.models.pretrained import is_pretrained, task_of
from pytest_infer.models.service import ServiceAddress, is_service

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp8", "int16", "int8", "int4")
_TORCH_SUFFIXES = (".pt2", ".pt", ".pth", ".ts", ".jit", ".torchscript")

Source = str | os.PathLike[str] | Callable[[], object]


@dataclass(frozen=True, init=False)
class Model:
    """A model, with the settings that apply to it alone.

    It is a file, a folder, an `hf://` path, a server's URL, or a callable that returns a PyTorch module.
    """

    path: Path | str
    """It is a str for an `hf://` address, a URL or a callable's `module:qualname`, and else a Path."""
    name: str
    dataset: object = field(hash=False)
    batches: tuple[int, ...] | None
    variants: dict[str, Path | str] = field(hash=False)
    """The file to use for a precision, in place of a derived one."""
    shapes: dict[str, tuple[int, ...]] = field(hash=False)
    """The shape of one sample, by input name."""
    batch_axis: Stated = field(hash=False)
    """Where the batch is: a number, None for nowhere, a dict of those by input or output name, or "auto"."""
    keep_float: tuple[str, ...]
    """The layers and operator types that a derived precision leaves in float."""
    pipeline: Factory | None
    """The function `(inputs, run)` that each call goes through, by its `module:qualname`."""
    calibrator: str
    """How a derived int8 model gets its ranges: "minmax", "entropy", "percentile" or "percentile:99.9"."""

    def __init__(
        self,
        path: Source,
        *,
        name: str | None = None,
        dataset: object = None,
        batches: Iterable[int] | int | None = None,
        variants: Mapping[str, Source | Service] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        batch_axis: Stated = "auto",
        keep_float: Iterable[str] | str = (),
        pipeline: Callable[..., object] | None = None,
        calibrator: str | tuple[str, float] = calibrators.MINMAX,
    ) -> None:
        source = _source(path, "A model")
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise InputError(f"A model's name must be a string such as 'resnet50', not {name!r}.")
        sizes = _by_name(shapes, "shapes", "{'input': (3, 224, 224)}")
        vars(self).update(  # The class is frozen, so plain assignment raises.
            path=source,
            name=name or _default_name(source),
            dataset=dataset,
            batches=None if batches is None else _batches(batches),
            variants=_variants(variants),
            shapes={
                key: _sizes(value, f"The shape of {key!r}", "(3, 224, 224)", may_be_empty=True)
                for key, value in sizes.items()
            },
            batch_axis=_batch_axis(batch_axis),
            keep_float=_keep_float(keep_float),
            pipeline=_pipeline(pipeline),
            calibrator=calibrators.checked(calibrator),
        )


class Service(Model):
    """A server that the plugin starts for each load, calls through `client`, and stops.

    In `command`, `{port}` becomes a free port on loopback. It runs in `cwd`, which starts at the test file's
    folder. It is ready once the path `ready` answers: by default /health, and /v2/health/ready for "oip".
    `client` is "openai", "oip", or an importable function `(inputs, url)` that returns the outputs.
    The other arguments are those of `Model`.
    """

    def __init__(
        self,
        command: Sequence[str | float | os.PathLike[str]],
        ready: str | None = None,
        client: str | Callable[..., object] = "openai",
        *,
        cwd: str | os.PathLike[str] = ".",
        **settings: Any,
    ) -> None:
        super().__init__(str(ServiceAddress.checked(command, ready, client, cwd)), **settings)


def changed(model: Model, path: Source | None = None, **settings: Any) -> Model:
    """A copy of the model, with this path and these settings in place of its own."""
    own = {name: value for name, value in vars(model).items() if name != "path"}
    return Model(model.path if path is None else path, **own | settings)


def is_selected(model: Model, selector: object, folder: Path) -> bool:
    """True for the model's name, file name or path, or a Model of its name. Paths start at `folder`."""
    if str(getattr(selector, "name", selector)) == model.name:
        return True
    if not isinstance(selector, str | os.PathLike):
        return False
    text = os.fspath(selector)
    if text in (str(model.path), Path(model.path).name):
        return True
    if server_url.is_url(model.path) and text == server_url.with_port(str(model.path)):
        return True
    path = folder / os.path.expanduser(text)  # noqa: PTH111
    return "\0" not in text and os.path.realpath(path) == os.path.realpath(model.path)


def as_model(value: object, folder: Path) -> Model:
    """The Model that a marker or fixture gave, with its relative paths starting at `folder`."""
    if isinstance(value, str | os.PathLike) or callable(value):
        value = Model(value)
    if not isinstance(value, Model):
        fix = "For several, use models=[...]." if isinstance(value, list | tuple) else "Save it to a file."
        raise InputError(f"A model must be a path or a Model(...), not a {type(value).__name__}. {fix}")

    def anchored(path: Path | str) -> Path | str:
        if is_service(path):
            return str(ServiceAddress.parse(path).starting_at(folder))
        return path if isinstance(path, str) else folder.absolute() / os.path.expanduser(path)  # noqa: PTH111

    variants = {precision: anchored(path) for precision, path in value.variants.items()}
    return changed(value, anchored(value.path), variants=variants)


def is_python_file(path: Path | str) -> bool:
    return str(path).lower().endswith(".py") and not is_factory(path)


def is_torch(path: Path | str) -> bool:
    """True for a callable, a file that is named as PyTorch's are, and a model of transformers."""
    return is_factory(path) or str(path).lower().endswith(_TORCH_SUFFIXES) or is_pretrained(path)


def is_tensorrt_engine(path: Path | str) -> bool:
    return str(path).lower().endswith((".engine", ".plan")) and not is_address(path)


def is_address(path: Path | str) -> bool:
    """True for a model that has no file: a callable, or a server."""
    return is_factory(path) or server_url.is_server(path)


def is_language_model(path: Path | str) -> bool:
    """True for a model in the format of transformers that is no encoder."""
    return is_pretrained(path) and task_of(path) is None


def _source(value: object, subject: str) -> Path | str:
    if isinstance(value, Service):
        return value.path
    if isinstance(value, Factory):
        return value
    if callable(value):
        return Factory.of(value)
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{subject} needs a path such as 'models/resnet50.onnx', not {value!r}.")
    if is_service(text):
        return text
    if text.startswith(SCHEME):
        HubFile.parse(text)
        return text
    if text.startswith("hf:/"):
        raise InputError(f"Give {text!r} as a string that starts with {SCHEME}: a Path drops a slash.")
    if server_url.is_url(text.strip()):
        return server_url.checked(text)
    if "://" in text:
        raise InputError(f"{text} is a URL. Download the file, or use {SCHEME}owner/repo[@revision]/file.")
    return Path(text)


def _default_name(source: Path | str) -> str:
    if isinstance(source, Path):
        return source.stem or "model"
    if isinstance(source, Factory):
        return source.qualname
    if is_service(source):
        return "service"
    if server_url.is_url(source):
        return server_url.name_of(source)
    remote = HubFile.parse(source)
    stem = PurePosixPath(remote.file).stem or "model"
    # Nearly every repository has a model.onnx, and often a model_quantized.onnx beside it.
    if stem == "model" or stem.startswith(("model_", "model-", "model.")):
        return remote.repo.partition("/")[2] + stem.removeprefix("model")
    return stem


def _by_name(value: object, argument: str, example: str) -> Mapping[str, object]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise InputError(f"A model's {argument} must be a dict such as {example}, not {value!r}.")
    return value


def _variants(value: object) -> dict[str, Path | str]:
    variants: dict[str, Path | str] = {}
    for key, path in _by_name(value, "variants", "{'int8': 'model.int8.onnx'}").items():
        precision = key.strip().lower()
        if precision not in PRECISIONS:
            raise InputError(
                f"A model's variants has {key!r}, which is not a precision. {suggest(key, PRECISIONS)}"
            )
        if precision in variants:
            raise InputError(f"A model's variants has {precision} twice. Keep one.")
        variants[precision] = _source(path, f"The {precision} variant")
    return variants


def _batch_axis(value: Any) -> Stated:
    def axis(each: Any) -> int | None:
        if each is not None and (isinstance(each, bool) or not hasattr(each, "__index__")):
            raise InputError(
                "A model's batch_axis must be a whole number, None for no batch axis, or a dict of those "
                f"such as {{'state': 1}}, not {value!r}."
            )
        return each if each is None else operator.index(each)

    if isinstance(value, Mapping):
        return {name: axis(each) for name, each in _by_name(value, "batch_axis", "{'state': 1}").items()}
    return "auto" if isinstance(value, str) and value == "auto" else axis(value)


def _keep_float(value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if value is None:
        return ()
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(
            f"A model's keep_float must list layers or operator types, such as ['head', 'Gemm'], "
            f"not {value!r}."
        )
    return tuple(
        dict.fromkeys(map(str, sorted(names, key=str) if isinstance(value, set | frozenset) else names))
    )


def _pipeline(value: object) -> Factory | None:
    if value is None or isinstance(value, Factory):
        return value
    with suppress(InputError):
        if callable(value):
            return Factory.of(value)
    raise InputError(
        f"A model's pipeline cannot be {value!r:.80}, since the engine's own process must import it by "
        "its name. Write `def detect(inputs, run): ...` at the top level of a module, and give "
        "pipeline=detect."
    )


def _batches(value: object) -> tuple[int, ...]:
    sizes = _sizes(value if isinstance(value, Iterable) else [value], "A model's batches", "[1, 8]")
    if not sizes:
        raise InputError("A model's batches is empty, so nothing would run. List a size, or leave it out.")
    return tuple(dict.fromkeys(sizes))


def _sizes(value: Any, subject: str, example: str, *, may_be_empty: bool = False) -> tuple[int, ...]:
    """With `may_be_empty`, one axis of several may be 0, as in a decoder's cache before its first token."""
    try:
        sizes = tuple(-1 if isinstance(size, bool) else operator.index(size) for size in value)
    except TypeError:
        sizes = (-1,)
    if any(size < 0 for size in sizes) or sizes.count(0) > (may_be_empty and len(sizes) > 1):
        raise InputError(f"{subject} must be whole numbers above 0, such as {example}, not {value!r}.")
    return sizes
