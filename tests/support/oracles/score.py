"""Scores and losses in float64 NumPy, with gradients written out by hand."""

import numpy as np
from scipy.special import log_softmax, logsumexp, xlogy

from support.helpers import f64


def _capped(logits, soft_cap):
    """The capped logits, and their derivative."""
    if soft_cap is None:
        return f64(logits), 1.0
    tanh = np.tanh(f64(logits) / soft_cap)
    return soft_cap * tanh, 1 - tanh**2


def _one_hot(tokens, size):
    return np.arange(size) == np.asarray(tokens)[..., None]


def scores(logits, tokens, cotangents, temperature=1.0, soft_cap=None, allowed=True):
    """The log-probability, entropy and logsumexp, and the logits' gradient for their cotangents."""
    capped, slopes = _capped(logits, soft_cap)
    temperature = f64(temperature)[..., None]
    final = np.where(allowed, capped, -np.inf) / temperature
    log_p, chosen = log_softmax(final, -1), _one_hot(tokens, final.shape[-1])
    p = np.exp(log_p)
    p_log_p = xlogy(p, p)
    entropy = -p_log_p.sum(-1)
    of_log_prob, of_entropy, of_logsumexp = (f64(c)[..., None] for c in cotangents)
    gradient = (
        of_log_prob * (chosen - p)
        - of_entropy * (p_log_p + p * entropy[..., None])
        + of_logsumexp * p
    )
    values = np.where(chosen, log_p, 0).sum(-1), entropy, logsumexp(final, -1)
    return values, gradient * allowed * slopes / temperature


def cross_entropy(logits, labels, cotangent, label_smoothing=0.0, z_loss=0.0, soft_cap=None):
    """Each token's loss, and the logits' gradient. A label of -100 is ignored."""
    capped, slopes = _capped(logits, soft_cap)
    size, kept = capped.shape[-1], np.asarray(labels) != -100
    target = (1 - label_smoothing) * _one_hot(labels, size) + label_smoothing / size
    log_p, normaliser = log_softmax(capped, -1), logsumexp(capped, -1)
    losses = -(target * np.where(target > 0, log_p, 0)).sum(-1) + z_loss * normaliser**2
    gradient = np.exp(log_p) * (1 + 2 * z_loss * normaliser[..., None]) - target
    return losses * kept, gradient * slopes * (f64(cotangent) * kept)[..., None]


def through_layer(hidden, weight, dlogits):
    """The gradients of hidden, weight and bias."""
    flat = dlogits.reshape(-1, dlogits.shape[-1])
    return dlogits @ f64(weight).T, f64(hidden).reshape(len(flat), -1).T @ flat, flat.sum(0)
