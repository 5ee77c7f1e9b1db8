"""Tries a model, and writes a first test for it. It never overwrites a file."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from pathlib import Path

from pytest_infer import settings
from pytest_infer.backends import registry, selection
from pytest_infer.backends.info import Takes
from pytest_infer.backends.secret_options import refuse_secrets
from pytest_infer.cli import terminal
from pytest_infer.cli.init import bytemlperf, smoke_run, template
from pytest_infer.cli.init.smoke_run import Fit
from pytest_infer.errors import InferError, InputError
from pytest_infer.models.batch_axes import Stated
from pytest_infer.models.model import Model, is_tensorrt_engine, is_torch
from pytest_infer.models.pretrained import architecture_of, described, is_pretrained, task_of
from pytest_infer.models.server_url import is_url, speaks_oip
from pytest_infer.settings.secrets import masked
from pytest_infer.wording import printable

_BATCHES = (1, 4)
_SAVED_MODEL = "saved_model.pb"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="MODEL", help="a model's file, folder or hf:// path, or a ByteMLPerf workload file"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: test_<name>.py")
    parser.add_argument("--backend", metavar="NAME", help="default: the one for the model's format")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="INPUT=SIZES",
        help="the shape of one sample, such as pixels=3,224,224, in place of a guess; repeatable",
    )
    parser.add_argument(
        "--batch-axis",
        action="append",
        default=[],
        metavar="[INPUT=]AXIS",
        help="the axis of the batch, or none, where the model does not show it; repeatable",
    )
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option for the backend; repeatable",
    )
    parser.add_argument("--model", metavar="PATH", help="a workload's model, if it is not in the zoo")


def run(arguments: argparse.Namespace) -> int:
    is_workload = arguments.source.lower().endswith(".json")
    if arguments.model and not is_workload:
        raise InputError("--model goes with a ByteMLPerf workload file. Leave it out, or give one.")
    work = bytemlperf.read(Path(arguments.source)) if is_workload else None
    shapes = dict(settings.checked(_shape, each, "--shape") for each in arguments.shape)
    model = _model(
        arguments.model or (work.model if work else arguments.source),
        shapes,
        _batch_axis(arguments.batch_axis),
    )
    name = work.name if work else model.name
    target: Path = arguments.output or Path(f"test_{template.identifier(name)}.py")
    _require_new_test_file(target)
    usual = _usual_backend(model.path)
    backend = settings.name(arguments.backend or usual)
    registry.address_of(backend)
    options = settings.options_for(
        backend, settings.checked(settings.assignments, arguments.option, "--option")
    )
    refuse_secrets(backend, options)
    written = {key: value for key, value in options.items() if masked(options)[key] == value}
    left_out = [
        f"the test leaves out the option {key}, which holds a secret: give pytest --infer-option={key}=..."
        for key in options
        if key not in written
    ]
    path = _path_from(target.parent, model.path)
    if (task := task_of(model.path)) and not work:
        _write(target, template.render_encoder(path, name, arguments.backend and backend, written, task))
        note = f"this is {task.value}, which init does not load, so run the test to try it"
        _advise(target, Fit(batches=_BATCHES), [note, *left_out])
        return 0
    if selection.only_backends_for(model.path) and not work:
        _require_generating(model.path)
        _write(target, template.render_generation(path, name, arguments.backend and backend, written))
        _advise(
            target,
            Fit(batches=(1,)),
            ["init does not load a language model, so run the test to try it", *left_out],
        )
        return 0
    try:
        fit = smoke_run.fit(
            model, backend, options, work.batches if work else _BATCHES, work.shapes if work else {}
        )
    except InferError as error:
        # A workload's test is written even if its model is missing, since the user can add it later.
        if work is None or arguments.model:
            lacks_option = "the option" in str(error) and not options
            hint = " Give init an option as --option=KEY=VALUE." if lacks_option else ""
            raise type(error)(f"{error}{hint}") from None
        fit = Fit(batches=work.batches, problem=f"{error}\nSet MODEL in the test, or run init with --model.")
    listed = None if backend == usual and usual in (registry.DEFAULT, registry.DEFAULT_FOR_CODE) else backend
    _write(target, template.render(path, name, listed, fit, work, written))
    _advise(target, fit, [*(work.notes if work else []), *left_out])
    return 0


def _write(target: Path, source: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("x", encoding="utf-8") as file:
        file.write(source)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise ValueError("write an input's name and the shape of one sample, such as pixels=3,224,224")
    return name, tuple(
        0 if size.strip() == "0" else settings.count(size)
        for size in re.split(r"[,xX]", sizes.strip("()[], "))
    )


def _batch_axis(texts: list[str]) -> Stated:
    def parse(text: object) -> tuple[str, int | None]:
        name, _, axis = (part.strip() for part in str(text).rpartition("="))
        if not re.fullmatch(r"(?i)none|-?[0-9]{1,2}", axis):
            raise ValueError("give an axis's number or none, after INPUT= for one input alone")
        return name, None if axis.lower() == "none" else int(axis)

    axes = dict(settings.checked(parse, text, "--batch-axis") for text in texts)
    if "" in axes and len(axes) > 1:
        raise InputError(
            "--batch-axis takes one axis for the whole model, or one for each input that it names."
        )
    return axes.get("", axes or "auto")  # type: ignore[no-any-return]


def _model(source: str | Path, shapes: dict[str, tuple[int, ...]], batch_axis: Stated) -> Model:
    path = Model(source).path
    if isinstance(path, Path):
        path = path.parent if path.name == _SAVED_MODEL else path.expanduser()
    return Model(path, shapes=shapes, batch_axis=batch_axis)


def _usual_backend(path: Path | str) -> str:
    if isinstance(path, Path) and (path / _SAVED_MODEL).exists():
        return registry.names_that_take(Takes.SAVED_MODEL)[0]
    if is_torch(path) or is_tensorrt_engine(path) or selection.only_backends_for(path):
        return selection.default_for(path)
    suffix = Path(path).suffix.lower()
    return next((name for name, row in registry.built_in().items() if row.suffix == suffix), registry.DEFAULT)


def _require_generating(source: Path | str) -> None:
    """Refuses a server of tensors, and a model of transformers that is no causal language model."""
    if is_url(source) and speaks_oip(source):
        raise InputError("init cannot write a test for this server. The manual's page on services has one.")
    kind = architecture_of(described(source)) if is_pretrained(source) else "CausalLM"
    if not re.search("CausalLM|LMHead|(?<!T5For)(?<!BartFor)(?<!WhisperFor)ConditionalGeneration", kind):
        raise InputError(
            f"{source} is a {kind or 'model of no stated kind'}, and init knows tests only for classifiers "
            f"of texts or images, embedders and causal language models. Export it to ONNX and give init that "
            "file, or give model= a function that returns the module."
        )


def _require_new_test_file(target: Path) -> None:
    if os.path.lexists(target):
        raise InputError(f"{target} exists already, and is left as it is. Name a new file with -o.")
    if target.suffix != ".py" or "." in target.stem:
        raise InputError(f"pytest cannot run a file named {target.name}. Give -o one such as test_model.py.")


def _path_from(folder: Path, model: Path | str) -> str:
    """The model's path as the test states it: relative to the test's folder, if both are in one project."""
    if isinstance(model, str):
        return model
    place = model.absolute().parent.resolve() / model.name
    if model.is_absolute() and not any(place.is_relative_to(each.resolve()) for each in (Path(), folder)):
        return model.as_posix()
    return Path(os.path.relpath(place, folder.resolve())).as_posix()


def _advise(target: Path, fit: Fit, notes: list[str]) -> None:
    print(printable(f"written to {target}"))
    for note in [*fit.notes, *notes]:
        terminal.say(note, "note: ")
    if fit.problem:
        print("\nThe test needs an edit before it passes:")
        terminal.say(fit.problem, "  ")
    command = printable(f"pytest {shlex.quote(str(target))}")
    print(f"\nMeasure, and save a baseline:\n  {command} --infer-save-baseline=baseline")
    print(f"From then on, fail on a regression:\n  {command} --infer-baseline=baseline")
    print(f"Or, with nothing saved, compare with a git revision:\n  {command} --infer-against=main")
