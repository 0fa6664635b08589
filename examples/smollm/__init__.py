"""Fine-tunes SmolLM2-135M with `linear_cross_entropy`. docs/training.md describes it."""
