"""The cross-entropy of logits against class indices."""
