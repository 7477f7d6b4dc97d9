"""A linear layer and its cross-entropy, never holding all the logits."""
