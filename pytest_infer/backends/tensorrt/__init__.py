"""NVIDIA's backends: `tensorrt`, `dla`, `trtexec` and `trtexec-dla`."""
