"""Backends as a third party wrote them for the first release: no base class, and every optional member."""

from pathlib import Path

from pytest_infer import EngineInfo, Layer, Unavailable


class PlainEngine:
    def __init__(self, case):
        self.info = EngineInfo(device=case.device, precision=case.precision)
        self.offset = case.options.get("offset", 0)

    def run(self, inputs):
        return {"y": inputs["x"] + self.offset}

    def close(self):
        pass


class BindingEngine(PlainEngine):
    def bind(self, inputs):
        self.calls = 0
        return self.count

    def count(self):
        self.calls += 1

    def totals_ms(self):
        return {"compute": 7.0 * getattr(self, "calls", 0)}

    def profile(self, inputs, calls):
        return [Layer(name="quack", type="Add", ms=3.0)]


class TimingEngine(PlainEngine):
    def time(self, inputs, seconds, min_calls):
        calls = max(min_calls, int(seconds * 200) + 1)
        return [5.0] * calls, 5.0 * calls


class SummaryEngine(PlainEngine):
    def figures(self, inputs, seconds):
        return {"mean_ms": 4.0}


class Plain:
    precisions = ("fp32",)
    device_kind = "cpu"
    engine = PlainEngine

    def devices(self):
        return []

    def build(self, job):
        return job.model

    def load(self, built, case):
        return self.engine(case)


class Binding(Plain):
    engine = BindingEngine


class Timing(Plain):
    engine = TimingEngine


class Estimating(Plain):
    engine = SummaryEngine
    source = "estimated"


class Referring(Plain):
    reference = ("duck_backends:Plain", "fp32", {"offset": 2})


class Absent(Plain):
    device_kind = "pond"
    emulator = "duck_backends:Plain"

    def devices(self):
        raise Unavailable("There is no pond here.")


class Sharing(Plain):
    device_kind = "pond"
    visibility_variables = ("VISIBLE_PONDS",)

    def devices(self):
        return ["0"]

    def shared_resource(self, options):
        return f"river:{options['river']}"


class Converting(Plain):
    def from_onnx(self, path):
        converted = Path(path).with_suffix(".duck")
        converted.write_text("quack")
        return converted

    def build(self, job):
        raise Unavailable(f"The build was given {job.model.name}.")
