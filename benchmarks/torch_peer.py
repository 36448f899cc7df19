"""PyTorch's side of the GPU benchmarks: strict float32, replayed from a CUDA graph, with data on the GPU."""

import timm
import torch
import transformers

torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True

TIMM_NAMES = {"mobilenetv2": "mobilenetv2_100", "mobilenetv3_large": "mobilenetv3_large_100"}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
TRANSFORMERS = {
    "minilm": lambda: transformers.BertModel(transformers.BertConfig(**MINILM), add_pooling_layer=False),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)),
    "detr": lambda: transformers.DetrForObjectDetection(transformers.DetrConfig(num_labels=91)),
    "whisper_encoder": lambda: transformers.WhisperModel(transformers.WhisperConfig()).encoder,
}


def network(name):
    """The architecture that tests/models/export.py or timm has under that name, with random weights."""
    if name in TRANSFORMERS:
        return TRANSFORMERS[name]()
    name = TIMM_NAMES.get(name, name)
    return timm.create_model(name) if timm.is_model(name) else None


def replayed(name, arrays):
    """A call that starts the model on the first of the arrays. None for a name that is not known."""
    if (model := network(name)) is None:
        return None
    model, x = model.eval().cuda(), torch.from_numpy(arrays[0]).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):  # cuDNN chooses its kernels
            model(x)
        with torch.cuda.graph(graph):
            model(x)
    graph.operands = model, x  # which it points into
    return graph.replay


def product(side):
    a, b, result = torch.rand(3, side, side, device="cuda")
    return lambda: torch.matmul(a, b, out=result)
