"""Times one load's generations, for `infer.generate()`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.measure.prompts import Prompts
from pytest_infer.measure.timing_plan import NO_GOAL, Goal
from pytest_infer.measure.token_timing import TokenTiming
from pytest_infer.results import timed_on
from pytest_infer.results.measurement import RawTimings, Timings
from pytest_infer.settings import Settings

IN_BURSTS = (
    "each reply's tokens arrived in bursts, so there is no tpot_ms, and ttft_ms includes later tokens. "
    "Switch off any buffering in a proxy before the server"
)


@dataclass(frozen=True)
class GenerationPlan:
    """The `TimingPlan` of one `infer.generate()`."""

    prompts: Prompts
    settings: Settings
    label: str = ""
    texts: dict[int, str] = field(default_factory=dict)
    """What each prompt gave as it stands. Only the first load spends time on these."""

    inputs_mb = 0.0
    traffic = None

    @property
    def batches(self) -> Sequence[Arrays]:
        return self.prompts.batches

    @property
    def names(self) -> Sequence[str]:
        return [f"prompt {at + 1}" for at in self.prompts.indices or range(len(self.prompts.texts))]

    def measure(self, engine: LoadedEngine, goal: Goal = NO_GOAL) -> Timings:
        asked, least_s, max_s = self.prompts, self.settings.duration_s, self.settings.max_duration_s
        self._warm_up(engine)
        timed = TokenTiming(engine, len(asked.texts), asked.max_tokens, asked.streams)
        timed.extend(len(asked.texts))
        self.texts.update(timed.texts | self.texts)
        while timed.seconds < least_s:
            timed.extend(math.ceil(timed.requests * (least_s / timed.seconds - 1)))
        measured = self._so_far(engine, timed, goal)
        while True:
            if asked.streams == 1 and not timed.is_net and goal.needs_net_times(measured):
                # The reported timings stay those of the clock. Further requests serve only the limits.
                requests, timed = (
                    timed.requests,
                    TokenTiming(engine, len(asked.texts), asked.max_tokens, 1, net=True),
                )
                timed.extend(requests)
            else:
                more_s = goal.more_seconds(measured, timed.seconds, max_s)
                wanted = math.ceil(timed.requests * more_s / timed.seconds)
                is_short_of_time = more_s < goal.shortfall(measured) * timed.seconds
                if wanted <= 0 or (is_short_of_time and wanted < max(len(asked.texts), asked.streams)):
                    return measured
                timed.extend(wanted)
            latest = self._so_far(engine, timed, goal)
            measured = (
                replace(measured, raw=replace(measured.raw, without_waits=latest)) if timed.is_net else latest
            )

    def _warm_up(self, engine: LoadedEngine) -> None:
        """Warms the engine up. Where timed prompts get a tag, it also generates each text without one."""
        prompts = self.prompts.texts
        warm_up = engine.prepare_prompts(prompts, self.prompts.max_tokens)
        self.texts.setdefault(prompts.index(max(prompts, key=len)), warm_up["text"])
        for prompt in range(len(prompts)) if warm_up["tags_prompts"] else ():
            if prompt not in self.texts:
                self.texts[prompt] = engine.generate_text(prompt)

    def _so_far(self, engine: LoadedEngine, timed: TokenTiming, goal: Goal) -> Timings:
        asked, usage = self.prompts, engine.usage()
        # The first call is that of an earlier `accuracy()`, if there was one at all.
        usage.pop("first_ms", None)
        return Timings(
            operation="generate",
            label=self.label,
            metrics=timed.metrics() | goal.metrics(timed.series_ns) | usage,
            timed_on=timed_on.describe_prompts(asked.texts, asked.max_tokens, asked.streams),
            quantiles_ms=timed.quantiles_ms(),
            notes=[*timed.notes, IN_BURSTS] if timed.in_bursts else timed.notes,
            raw=RawTimings(
                series_ns=dict(timed.series_ns),
                texts=[self.texts[prompt] for prompt in range(len(asked.texts))],
            ),
        )
