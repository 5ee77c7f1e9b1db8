"""Services on the real FastAPI and MLServer."""

import json
import re
import shutil

import numpy as np
import pytest
from locations import ROOT
from prerequisites import absent, require_module

PAGE = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/services.md").read_text(), re.M | re.S)
EXAMPLE = ROOT / "example_suite"
APP = """
    from fastapi import Body, FastAPI

    app = FastAPI()

    @app.get("/health")
    def health():
        return "ok"

    @app.post("/predict")
    def predict(rows: list = Body()):
        return rows
"""
RUNTIME = """
    import onnxruntime
    from mlserver import MLModel
    from mlserver.codecs import NumpyCodec
    from mlserver.types import InferenceResponse

    class Onnx(MLModel):
        async def load(self):
            self.session = onnxruntime.InferenceSession(self.settings.parameters.uri)
            return True

        async def predict(self, request):
            feed = {self.session.get_inputs()[0].name: NumpyCodec.decode_input(request.inputs[0])}
            output = NumpyCodec.encode_output("logits", self.session.run(None, feed)[0])
            return InferenceResponse(model_name=self.name, outputs=[output])
"""


def test_the_manual_gates_a_fastapi_service_in_12_lines(suite):
    require_module("fastapi")
    assert len(list(filter(None, PAGE[0].splitlines()))) <= 12
    suite.write("app.py", APP)
    np.savez(suite.path / "val.npz", x=np.eye(4, dtype="f"), labels=np.arange(4))
    suite.write("test_service.py", PAGE[0])
    run = suite.run()
    run.assert_outcomes(passed=1)
    assert (run.results[0]["metrics"]["top1"], run.results[0]["metrics"]["qps"] > 0) == (1, True)


def test_mlserver_gives_the_top1_of_the_example_on_each_transport(suite):
    require_module("tritonclient")
    if not shutil.which("mlserver"):
        absent("needs mlserver, with onnxruntime, in an environment of its own")
    model = str(EXAMPLE / "models/fashion_cnn.onnx")
    described = {"name": "fashion", "implementation": "runtime.Onnx", "parameters": {"uri": model}}
    described["inputs"] = [{"name": "image", "datatype": "FP32", "shape": [-1, 1, 28, 28]}]
    suite.write("repository/fashion/runtime.py", RUNTIME)
    suite.write("repository/fashion/model-settings.json", json.dumps(described))
    suite.write(
        "repository/settings.json", '{"host": "127.0.0.1", "parallel_workers": 0, "metrics_endpoint": null}'
    )
    suite.write(
        "test_served.py",
        f"""import numpy as np
import pytest
from pytest_infer import *
{PAGE[2]}
HTTP = ["env", "MLSERVER_HTTP_PORT={{port}}", "MLSERVER_GRPC_PORT=0", "mlserver", "start", "repository"]
DATA = Dataset.from_npz({str(EXAMPLE / "data/test.npz")!r}, preprocess=lambda x: x[None].astype("f") / 255)
pytestmark = pytest.mark.infer(dataset=DATA, batches=[50])

@pytest.mark.infer(model={model!r})
def test_file(infer):
    infer.accuracy()

@pytest.mark.infer(models=[MLSERVER, Service(HTTP, client="oip", name="http")])
def test_served(infer):
    infer.accuracy()
    assert infer.agreement({model!r}).top1_agreement == 1
    infer.benchmark(concurrency=2)
""",
    )
    run = suite.run()
    run.assert_outcomes(passed=3)
    assert [round(row["metrics"]["top1"], 3) for row in run.results] == [pytest.approx(0.935, abs=0.002)] * 3
    assert {row["runtime"].get("transport") for row in run.results} == {None, "gRPC", "HTTP, JSON"}
