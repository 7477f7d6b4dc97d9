"""GGUF's block formats, and weights that are kept in them."""
