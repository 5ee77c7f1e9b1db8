"""ONNX Runtime's backends: `cpu`, `cuda`, `dcu` and `onnxruntime`."""
