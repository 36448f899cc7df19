"""The float operators of the domain com.microsoft, against ONNX Runtime."""

import numpy as np
import pytest
from harness import floats, integers
from onnx import helper
from onnx_files import assert_as_onnxruntime

TOKENS, GAIN, SHIFT = floats(2, 5, 32), floats(32), floats(32)
PACKED = [TOKENS, floats(32, 96) / 4, floats(96)]
MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
ANGLES = [np.cos(floats(20, 8)), np.sin(floats(20, 8))]
WORDS = [integers(2, 5, dtype="int32", low=0, high=8), MASK, floats(9, 32), floats(7, 32), floats(2, 32)]


def grouped(count, lengths, room):
    """Four query heads and two others, with a cache."""
    cache = floats(2, len(lengths), 2, room, 16)
    for batch, length in enumerate(lengths):
        cache[:, batch, :, max(length - count, 0) :] = 0
    parts = [floats(len(lengths), count, 16 * heads) for heads in (4, 2, 2)]
    return [*parts, *cache, np.int32(lengths) - 1, np.array(max(lengths), np.int32)]


GROUPS = {"num_heads": 4, "kv_num_heads": 2}
# An operator, its inputs, which outputs to take, and its attributes.
CASES = [
    ("BiasGelu", [TOKENS, SHIFT], "y", {}),
    ("FastGelu", [TOKENS, SHIFT], "y", {}),
    ("QuickGelu", [TOKENS], "y", {"alpha": 1.5}),
    ("FusedMatMul", [TOKENS, TOKENS], "y", {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [floats(4, 2, 3), floats(2, 4, 5)], "y", {"transA": 1, "transBatchA": 1}),
    ("FusedGemm", [floats(3, 32), *PACKED[1:]], "y", {"activation": "LeakyRelu", "activation_alpha": 0.2}),
    (
        "FusedConv",
        [floats(1, 2, 5, 5), floats(3, 2, 3, 3), floats(3), floats(1, 3, 3, 3)],
        "y",
        {"activation": "Clip", "activation_params": [0.0, 0.5]},
    ),
    ("SkipLayerNormalization", [TOKENS, floats(5, 32), GAIN, SHIFT, GAIN], "y--s", {}),
    ("SkipSimplifiedLayerNormalization", [TOKENS, TOKENS, GAIN], "y--s", {"epsilon": 0.1}),
    ("LayerNormalization", [TOKENS, GAIN, SHIFT], "y", {}),
    ("SimplifiedLayerNormalization", [TOKENS, GAIN], "y", {}),
    ("EmbedLayerNormalization", [*WORDS, GAIN, SHIFT, MASK], "yms", {}),
    ("Attention", [*PACKED, MASK], "y", {"num_heads": 4}),
    ("Attention", [*PACKED, np.int32([5, 2]), None, floats(1, 4, 5, 5)], "y", {"num_heads": 4, "scale": 0.3}),
    ("Attention", [*PACKED, np.int32([5, 4, 1, 2])], "y", {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 64]}),
    ("Attention", [*PACKED, None, floats(2, 2, 4, 3, 8)], "yp", {"num_heads": 4, "unidirectional": 1}),
    (
        "QAttention",
        [
            integers(2, 5, 32, dtype="uint8"),
            integers(32, 96, dtype="int8", low=-60, high=60),
            floats(96),
            np.float32(0.01),
            np.float32(0.005),
            MASK,
            np.uint8(120),
        ],
        "y",
        {"num_heads": 4},
    ),
    ("MultiHeadAttention", [floats(2, 3, 32), TOKENS, -TOKENS, floats(96), MASK], "y", {"num_heads": 4}),
    ("MultiHeadAttention", [TOKENS, *floats(2, 2, 4, 7, 8)], "y", {"num_heads": 4}),
    (
        "MultiHeadAttention",
        [*floats(3, 2, 5, 32), None, None, None, *floats(2, 2, 4, 3, 8)],
        "ykv",
        {"num_heads": 4, "unidirectional": 1},
    ),
    ("GroupQueryAttention", grouped(5, [5, 5], 0), "ykv", GROUPS | {"local_window_size": 2, "softcap": 2.0}),
    ("GroupQueryAttention", [*grouped(1, [7, 4], 6), *ANGLES], "ykv", GROUPS | {"do_rotary": 1}),
    (
        "GroupQueryAttention",
        [*grouped(3, [7], 12), *ANGLES],
        "ykv",
        GROUPS | {"do_rotary": 1, "rotary_interleaved": 1},
    ),
    ("RotaryEmbedding", [TOKENS, np.int64([3]), *ANGLES], "y", {}),
    (
        "RotaryEmbedding",
        [floats(2, 3, 5, 32), MASK.astype("int64"), *ANGLES],
        "y",
        {"rotary_embedding_dim": 16, "num_heads": 3},
    ),
]


@pytest.mark.parametrize(
    ("operator", "inputs", "outputs", "attributes"), CASES, ids=[case[0] for case in CASES]
)
def test_a_fused_operator(operator, inputs, outputs, attributes):
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    domain = "" if operator in ("LayerNormalization", "SimplifiedLayerNormalization") else "com.microsoft"
    graph = helper.make_graph(
        [
            helper.make_node(
                operator, names, [name.strip("-") for name in outputs], domain=domain, **attributes
            )
        ],
        "graph",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name != "-"],
    )
    opsets = [helper.make_opsetid("", 12), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    assert_as_onnxruntime(model.SerializeToString(), "cpu", list(arrays.values()))
