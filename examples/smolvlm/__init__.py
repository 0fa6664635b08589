"""SmolVLM-256M-Instruct in plain JAX, with jaxkern's ops around its matrix products."""
