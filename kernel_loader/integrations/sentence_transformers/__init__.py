"""What `patch` does for sentence-transformers."""
