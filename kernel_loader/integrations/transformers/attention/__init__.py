"""Our attention as one of transformers' implementations."""
