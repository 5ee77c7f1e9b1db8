"""TensorFlow's backends: `tensorflow`, `tensorflow-gpu` and `tftrt`."""
