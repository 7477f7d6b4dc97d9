"""silu(gate) * up, the activation of SwiGLU."""
