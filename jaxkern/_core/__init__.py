"""The framework that turns the description of a kernel into a JAX primitive."""

from jaxkern._core.kernel import Core, Groups, Kernel, Operand, Result
from jaxkern._core.primitive import register

__all__ = ["Core", "Groups", "Kernel", "Operand", "Result", "register"]
