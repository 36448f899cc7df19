"""The processor time of loading a model of 1,000 and of 10,000 nodes. It must grow linearly."""

import argparse
import os
import sys
import tempfile
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import kernlet as kl

_MOST_GROWTH = 1.5  # of the time for each node
SIDE = 16


def chain(step):
    """`step` gives an operator and its further inputs, which are names or weights."""

    def nodes_and_weights(count):
        nodes, weights = [], []
        for number in range(count):
            operator, *others = step(number)
            names = [other if isinstance(other, str) else f"w{number}" for other in others]
            weights += [numpy_helper.from_array(w, f"w{number}") for w in others if not isinstance(w, str)]
            nodes.append(helper.make_node(operator, [f"x{number}", *names], [f"x{number + 1}"]))
        return nodes, weights

    return nodes_and_weights


def weight(number, *shape):
    return np.random.default_rng(number).standard_normal(shape, np.float32) / SIDE


def wide(count):
    """All results are alive at once."""
    nodes = [helper.make_node("MatMul", ["x0", f"w{n}"], [f"y{n}"]) for n in range(count // 2)]
    nodes += [helper.make_node("Mul", [f"y{n}", f"y{n - 1}"], [f"z{n}"]) for n in range(1, count // 2)]
    nodes.append(helper.make_node("Concat", [f"z{n}" for n in range(1, count // 2)], [f"x{count}"], axis=1))
    return nodes, [numpy_helper.from_array(weight(n, SIDE, SIDE), f"w{n}") for n in range(count // 2)]


GRAPHS = {
    "maps": chain(lambda n: [("Add", weight(n, SIDE)), ("Tanh",), ("Mul", f"x{max(n - 2, 0)}")][n % 3]),
    "products": chain(lambda n: ("Relu",) if n % 2 else ("MatMul", weight(n, SIDE, SIDE))),
    "rows": chain(lambda n: ("Softmax",) if n % 2 else ("Add", f"x{n // 2}")),
    "views": chain(lambda n: ("Transpose",) if n % 2 else ("Neg",)),
    "wide": wide,
}


def model(name, count):
    nodes, weights = GRAPHS[name](count)
    source = helper.make_tensor_value_info("x0", TensorProto.FLOAT, ["batch", SIDE])
    result = helper.make_empty_tensor_value_info(f"x{count}")
    graph = helper.make_graph(nodes, name, [source], [result], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def seconds(data, device):
    """Of a cold load and a first call."""
    with tempfile.TemporaryDirectory() as os.environ["KERNLET_CACHE_DIR"]:
        start = time.process_time()
        kl.load(data, device=device)(np.ones((2, SIDE), np.float32))
        return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(GRAPHS))
    parser.add_argument("--nodes", type=int, nargs=2, default=[1_000, 10_000])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    (few, many), growths = options.nodes, []
    for name in options.graphs:
        _, short, long = (seconds(model(name, count), options.device) for count in (10, few, many))
        growths.append(long / many / (short / few))
        print(
            f"{name}: {short:.2f} s for {few} nodes, {long:.2f} s for {many}: {growths[-1]:.2f} times linear"
        )
    sys.exit(max(growths) > _MOST_GROWTH)


if __name__ == "__main__":
    main()
