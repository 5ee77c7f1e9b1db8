"""Fails a `.py` model's lower precision if its code never read the precision and gives the fp32 outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine import variants
from pytest_infer.engine.answers import digest_of
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build, CaseSpec
from pytest_infer.errors import EngineError
from pytest_infer.measure.prompts import Prompts

Batches = Callable[[], Iterable[tuple[str, Arrays]]]
"""Gives the batches of one operation again, each with a clause that names its samples."""


class UnreadPrecisionCheck:
    """Keeps what a test ran for as long as its model has not read the precision, to run it again in fp32."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._work: list[Batches | Prompts] = []

    def add(self, work: Batches | Prompts) -> None:
        spec = self._runner.spec
        if spec.source == spec.model.path and self._is_unread():
            self._work.append(work)

    def check(self, references: Sequence[Build]) -> None:
        """`references` are those of the test's `agreement()` calls, which may state the options of fp32."""
        if not (self._work and self._is_unread()):
            return
        runner, own = self._runner, self._runner.spec
        runner.unload()
        # Most models that differ do so at once, which spares them a pass over the data.
        for count in (1, None):
            with closing(runner.load_afresh(runner.own_build)) as engine:
                ours = list(islice(self._outputs(engine), count))
            if not engine.ignores_precision() or not self._fp32_gives(ours, references):
                return
        raise EngineError(
            f"{runner.own_build} never read case.precision, and gives exactly the outputs of fp32, so "
            f"{own.precision} was not measured. Have load(case) choose the model by case.precision, or leave "
            f"{own.precision} out of precisions=. If the code runs in {own.precision} as it is, say so in "
            f'load(case): assert case.precision == "{own.precision}"'
        )

    def _is_unread(self) -> bool:
        return all(engine.ignores_precision() for engine in self._runner.own_loads)

    def _fp32_gives(self, outputs: Sequence[object], references: Sequence[Build]) -> bool:
        runner, own = self._runner, self._runner.spec
        default = variants.reference(runner, own.model, None)
        twin = replace(default, options=own.options)
        # A sweep gives its fp32 case the same options.
        if "fp32" in (runner.settings.precisions or ()) or not own.options:
            return self._gives(twin, outputs)
        stated = (each.spec for each in references if each.spec.model.path == own.model.path)
        try:
            return self._gives(next(stated, default), outputs)
        except Exception:  # With --infer-in-process, the model's own exception arrives as it is.
            # The code needs its options, so only one that names the precision can set it apart from fp32.
            is_named = any(own.precision in str(option).lower() for option in own.options.items())
            return not is_named and self._gives(twin, outputs)

    def _gives(self, spec: CaseSpec, outputs: Sequence[object]) -> bool:
        with closing(self._runner.load_afresh(self._runner.build(spec))) as engine:
            return all(ours == theirs for ours, theirs in zip(outputs, self._outputs(engine), strict=False))

    def _outputs(self, engine: LoadedEngine) -> Iterator[object]:
        """The text for each prompt, and a digest of the outputs for each batch."""
        for work in self._work:
            if isinstance(work, Prompts):
                engine.prepare_prompts(work.texts, work.max_tokens)
                yield from map(engine.generate_text, range(len(work.texts)))
            else:
                yield from (digest_of(engine.run_unchecked(inputs)) for _, inputs in work())
