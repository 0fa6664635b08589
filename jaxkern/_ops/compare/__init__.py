"""Whether arrays and trees of them are close, and if not, where and by how much."""

from jaxkern._ops.compare.api import Comparison, allclose, compare
from jaxkern._ops.compare.report import assert_close

__all__ = ["Comparison", "allclose", "assert_close", "compare"]
