"""What `generate` does differently for a patched model."""
