"""Times each op beside the best way to do it in stock PyTorch: `python -m benchmarks`."""

import os

# ONNX Runtime otherwise reports its use over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
