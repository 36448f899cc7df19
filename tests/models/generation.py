"""How GPT-2 and Piper are driven. `run` takes a list of inputs and gives a list of outputs."""

import numpy as np

# "Alan Turing theorized that computers would one day become"
PROMPT = [36235, 39141, 18765, 1143, 326, 9061, 561, 530, 1110, 1716]
LAYERS, HEADS, FEATURES = 12, 12, 64


def gpt2_inputs(tokens, cache):
    past, tokens = cache[0].shape[2], np.array([tokens])
    total = past + tokens.shape[1]
    return [tokens, np.ones((1, total), np.int64), np.arange(past, total)[None], *cache]


def greedy_tokens(run, prompt, count):
    cache, tokens = [np.zeros((1, HEADS, 0, FEATURES), np.float32)] * 2 * LAYERS, []
    while len(tokens) < count:
        logits, *cache = run(gpt2_inputs(tokens[-1:] or prompt, cache))
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def piper_inputs(phonemes, noise=0.0):
    """Random letters, laid out as Piper does: a start, a blank after each, and an end."""
    numbers = np.zeros((1, 2 * phonemes + 3), np.int64)
    numbers[0, ::2] = [1, *np.random.default_rng(phonemes).integers(14, 39, phonemes), 2]
    return [numbers, np.array(numbers.shape[1:]), np.float32([noise, 1, noise])]
