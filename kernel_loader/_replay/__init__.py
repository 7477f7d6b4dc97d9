"""Recording a pass once, and running it again with no Python between its kernels."""
