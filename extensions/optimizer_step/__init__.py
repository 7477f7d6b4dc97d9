"""What the ops that update parameters share. Not an op."""
