"""The softmax of attention, with its scale and masks."""
