"""Token scores and cross-entropy, from logits or from the output layer's input."""

from jaxkern._ops.score.api import (
    cross_entropy,
    linear_cross_entropy,
    linear_score_tokens,
    score_tokens,
)
from jaxkern._ops.score.scores import TokenScores

__all__ = [
    "TokenScores",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_score_tokens",
    "score_tokens",
]
