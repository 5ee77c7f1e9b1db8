"""Backend `litert`, for `.tflite` models."""
