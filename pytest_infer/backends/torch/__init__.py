"""PyTorch: running its modules, and exporting them for the ONNX backends."""
