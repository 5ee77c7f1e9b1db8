"""Derives fp16 and int8 models from an fp32 ONNX model, with ONNX Runtime's tools."""
