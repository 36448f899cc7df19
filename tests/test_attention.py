"""Attention, its caches and rotary embedding."""

import numpy as np
from harness import Case, Quantized, check, each, floats, integers, quantized, refused

import kernlet as kl


def attended(q, k, v, seen=True, bias=0, scale=None, softcap=None):
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    scores = np.tanh(scores / softcap) * softcap if softcap else scores
    powers = np.exp(scores + bias) * seen
    return (np.nan_to_num(powers / powers.sum(3, keepdims=True)) @ v).astype(np.float32)


def heads(queries, keys, groups=2):
    return [floats(2, 4, queries, 8), floats(2, groups, keys, 8, seed=1), floats(2, groups, keys, 5)]


def with_past(q, k, v, past_k, past_v):
    k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
    return attended(q, k, v, np.tri(q.shape[2], k.shape[2], past_k.shape[2])), k, v


def with_lengths(q, k, v, lengths):
    behind = (lengths[:, None] - 3 + np.arange(3))[:, None, :, None] - np.arange(k.shape[2])
    return attended(q, k, v, (behind >= 0) & (behind <= 2))


def updated(cache, update, starts, circular):
    result, length = cache.copy(), cache.shape[2]
    for batch, start in enumerate(starts):
        for step in range(update.shape[2]):
            if circular or start + step < length:
                result[batch, :, (start + step) % length] = update[batch, :, step]
    return result


def rotated(x, cos, sin, first, second):
    result, turned = x.copy(), (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


hidden_row = floats(5, 19) > 0
hidden_row[2] = False
angles = [np.cos(floats(9, 4) * 3), np.sin(floats(9, 4) * 3)]

CASES = [
    Case(
        "grouped heads", kl.attention, heads(5, 19), attended, atol=1e-6, again=[heads(1, 33), heads(40, 3)]
    ),
    Case(
        "a query that sees nothing gives zeros",
        kl.attention,
        [*heads(5, 19, 4), hidden_row],
        attended,
        atol=1e-6,
    ),
    Case(
        "a bias, a scale and a cap",
        lambda *xs: kl.attention(*xs, scale=2.0, softcap=1.5),
        [*heads(5, 19, 1), floats(4, 1, 19)],
        lambda q, k, v, bias: attended(q, k, v, True, bias, 2.0, 1.5),
        atol=1e-6,
    ),
    Case(
        "a cache that grows",
        lambda q, k, v, past_k, past_v: kl.attention(
            q, k, v, causal=True, past_key=past_k, past_value=past_v
        ),
        [*heads(6, 6), *heads(1, 0)[1:]],
        with_past,
        atol=1e-6,
        again=[[*heads(new, new), *heads(1, old)[1:]] for new, old in [(1, 6), (3, 20)]],
    ),
    Case(
        "a cache of fixed size, and a window",
        lambda q, k, v, lengths: kl.attention(q, k, v, causal=True, window=(2, None), lengths=lengths),
        [*heads(3, 12), np.int64([4, 11])],
        with_lengths,
        atol=1e-6,
    ),
    Case(
        "quantized",
        kl.attention,
        [quantized(1, 2, 4, 8, dtype="int8", scale=0.01, seed=seed) for seed in range(3)],
        lambda q, k, v: Quantized.of(attended(q.real, k.real, v.real), q.quant, "int8"),
    ),
    Case(
        "update_cache",
        lambda *xs: (kl.update_cache(*xs), kl.update_cache(*xs, circular=True)),
        [integers(2, 2, 7, 5), integers(2, 2, 3, 5), np.int64([1, 5])],
        lambda *xs: (updated(*xs, False), updated(*xs, True)),
    ),
    Case(
        "rotary halves at given positions",
        kl.rotary_embedding,
        [floats(2, 3, 5, 8), *angles, integers(2, 5, low=0, high=8)],
        lambda x, cos, sin, at: rotated(x, cos[at][:, None], sin[at][:, None], np.s_[:4], np.s_[4:]),
        atol=1e-6,
    ),
    Case(
        "rotary neighbours of some features",
        lambda *xs: kl.rotary_embedding(*xs, interleaved=True),
        [floats(2, 3, 9, 11), *angles],
        lambda x, cos, sin: rotated(x, cos, sin, np.s_[:8:2], np.s_[1:8:2]),
        atol=1e-6,
    ),
]


@each(CASES)
def test_case(case):
    check(case, kl.device("cpu"))


@each([case for case in CASES if case.name.startswith(("a cache that grows", "rotary halves"))])
def test_case_on_a_gpu(case, gpu):
    check(case, gpu)


def test_direct_calls():
    np.testing.assert_allclose(
        kl.attention(*heads(7, 7), causal=True), attended(*heads(7, 7), np.tri(7)), atol=1e-6
    )
    x = floats(2, 3, 9, 8)
    np.testing.assert_allclose(
        kl.rotary_embedding(x, *angles), rotated(x, *angles, np.s_[:4], np.s_[4:]), atol=1e-6
    )


def test_refusals():
    refused(kl.attention, *heads(2, 3, groups=3), match="4 query heads and 3 key heads")
    refused(kl.attention, *heads(2, 3), floats(2, 4), match="to broadcast")
    refused(kl.attention, *heads(2, 3)[:2], floats(2, 2, 4, 5), match="a value of shape")
    refused(kl.rotary_embedding, floats(1, 1, 9, 6), *angles, match="4 pairs, expected at most 3")
