"""The causal language model's loss, without the logits."""
