"""A strict double of ONNX Runtime's GPU providers, in an engine's process. It computes on the CPU.

FAKE_PROVIDER is the one installed. FAKE_PROVIDER_BROKEN makes it fall back with only a log line, as
CUDA's does unless its libraries, which come from pip, are preloaded.
"""

import os
import sys
from types import SimpleNamespace

PROVIDER = os.environ.get("FAKE_PROVIDER")
CPU = "CPUExecutionProvider"

if PROVIDER and any(argument.endswith("boot.py") for argument in sys.orig_argv):
    import onnx
    import onnxruntime

    preloaded = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, enable_fallback):
            ((self._asked, given),) = providers
            self._nodes = onnx.load(path).graph.node
            if self._asked != CPU:
                assert self._asked == PROVIDER
                assert not enable_fallback
                assert given.pop("device_id") in ("0", "1")
                assert given == ({"use_tf32": "0"} if PROVIDER.startswith("CUDA") else {})
                assert options.get_session_config_entry("session.record_ep_graph_assignment_info") == "1"
                if options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1":
                    if any(node.op_type == "Erf" for node in self._nodes):
                        raise RuntimeError(
                            "This session contains graph nodes that are assigned to the CPU EP"
                        )
                    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
                if "FAKE_PROVIDER_BROKEN" in os.environ or (PROVIDER.startswith("CUDA") and not preloaded):
                    print("libcudnn.so.9: cannot open shared object file", file=sys.stderr)
                    self._asked = CPU
            super().__init__(path, options, providers=[CPU])

        def get_providers(self):
            return list(dict.fromkeys([self._asked, CPU]))

        def get_provider_graph_assignment_info(self):
            return [
                SimpleNamespace(
                    ep_name=CPU if node.op_type == "Erf" else self._asked, get_nodes=lambda n=node: [n]
                )
                for node in self._nodes
            ]

    onnxruntime.InferenceSession = Session
    onnxruntime.get_available_providers = lambda: [PROVIDER, CPU]
    onnxruntime.preload_dlls = lambda: preloaded.append(True)
