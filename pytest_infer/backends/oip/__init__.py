"""Backend `oip`: a server of the Open Inference Protocol, such as Triton, KServe or MLServer."""
