"""The framework that turns the description of a kernel into a JAX primitive."""
