"""Writes the classic networks that the onnx package ships, with random weights, into a folder."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from onnx_files import light_graph

for name in ("bvlc_alexnet", "inception_v1", "squeezenet", "shufflenet", "densenet121"):
    Path(sys.argv[1], f"light_{name}.onnx").write_bytes(light_graph(name))
