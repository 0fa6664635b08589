"""Programs that use jaxkern. Run them from the root of the clone."""
