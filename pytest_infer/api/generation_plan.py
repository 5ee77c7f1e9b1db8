"""Times a load's generations until its limits are settled."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_infer.api.settling import LimitChecks, TimingPlan, further_calls
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.measure.prompts import Prompts
from pytest_infer.measure.token_timing import TokenTiming
from pytest_infer.results import timed_on
from pytest_infer.results.measurement import Measurement
from pytest_infer.results.metrics import percentile_of, token_series_of
from pytest_infer.settings import Settings
from pytest_infer.verdicts import limits
from pytest_infer.verdicts.limits import Limit

_BURSTS = (
    "each reply's tokens arrived in one burst, so ttft_ms is the whole request's time and tpot_ms is not the "
    "model's. Switch off any buffering in a proxy before the server"
)


@dataclass(frozen=True)
class GenerationPlan(TimingPlan):
    """How one `infer.generate()` times a load."""

    prompts: Prompts
    settings: Settings
    is_server: bool
    prefix: str = ""
    limits: Sequence[Limit] = field(default=())
    texts: dict[int, str] = field(default_factory=dict)
    """What each prompt gave as it stands. Only the first load spends time on these."""

    @property
    def inputs_mb(self) -> float:
        return 0

    @property
    def is_paired_alike(self) -> bool:
        return True

    def measure(self, engine: LoadedEngine) -> tuple[Measurement, LimitChecks]:
        asked, least_s, max_s = self.prompts, self.settings.duration_s, self.settings.max_duration_s
        self._warm_up(engine)
        timed = TokenTiming(engine, len(asked.texts), asked.max_tokens, asked.streams)
        timed.extend(len(asked.texts))
        self.texts.update(timed.texts | self.texts)
        while timed.seconds < least_s:
            timed.extend(math.ceil(timed.requests * (least_s / timed.seconds - 1)))
        while True:
            measured, checks, wanted = self._judged(engine, timed)
            affordable = int(timed.requests * (max_s / timed.seconds - 1))
            if not wanted or affordable < max(len(asked.texts), asked.streams):
                return measured, checks
            timed.extend(min(wanted, affordable))

    def _warm_up(self, engine: LoadedEngine) -> None:
        """A timed prompt may get a tag, and then its text has to come from a request of its own."""
        prompts = self.prompts.texts
        warm_up = engine.prepare_prompts(prompts, self.prompts.max_tokens)
        self.texts.setdefault(prompts.index(max(prompts, key=len)), warm_up["text"])
        for prompt in range(len(prompts)) if warm_up["tags_prompts"] else ():
            if prompt not in self.texts:
                self.texts[prompt] = engine.generate_text(prompt)

    def _judged(self, engine: LoadedEngine, timed: TokenTiming) -> tuple[Measurement, LimitChecks, int]:
        """Also returns how many further requests the limits on percentiles ask for."""
        percents = {
            limit: (named[1], parts[1])
            for limit in self.limits
            if (parts := percentile_of(limit.metric)) and (named := token_series_of(limit.metric))
            if named[0] == self.prefix and named[1] in timed.series_ns
        }
        # The memory and the load of a server's client say nothing about the server.
        asked, usage = self.prompts, {} if self.is_server else engine.usage()
        # The first call is that of an earlier `accuracy()`, if there was one at all.
        usage.pop("first_ms", None)
        limited = {
            each.metric.removeprefix(self.prefix): timed.percentile_ms(*at) for each, at in percents.items()
        }
        measured = Measurement(
            prefix=self.prefix,
            metrics=timed.metrics() | limited | usage,
            timed_on=timed_on.describe_prompts(asked.texts, asked.max_tokens, asked.streams),
            token_quantiles_ms=timed.quantiles_ms(),
            token_series_ns=dict(timed.series_ns),
            texts=[self.texts[prompt] for prompt in range(len(asked.texts))],
            notes=timed.notes + [_BURSTS] * timed.in_bursts,
            cpu_waits_ms=engine.cpu_waits_ms(),
        )
        checks, wanted = self._judge_values(measured), 0
        for limit, (series, percent) in percents.items():
            if limit.bound == "max":
                values_ns, unit = timed.series_ns[series], "token gaps" if series == "itl" else "requests"
                counts = (len(values_ns), int((values_ns > limit.value * 1e6).sum()))
                value_ms = timed.percentile_ms(series, percent)
                checks[limit] = limits.judge_percentile(limit, percent, value_ms, *counts, unit)
                if checks[limit].verdict == "inconclusive":
                    share = further_calls(percent, len(values_ns)) / len(values_ns)
                    wanted = max(wanted, math.ceil(share * timed.requests))
        return measured, self._doubting_bursts(checks) if timed.in_bursts else checks, wanted

    def _doubting_bursts(self, checks: LimitChecks) -> LimitChecks:
        """A burst would keep any limit on the later tokens, however slow the model is."""
        of_later_tokens = re.compile(f"{re.escape(self.prefix)}(tpot|itl)_.+")
        return checks | {
            limit: replace(check, verdict="inconclusive", message=f"{limit} is not settled: {_BURSTS}")
            for limit, check in checks.items()
            if check.verdict != "breached" and of_later_tokens.fullmatch(limit.metric)
        }
