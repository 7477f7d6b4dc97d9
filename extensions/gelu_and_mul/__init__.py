"""gelu(gate) * up, the activation of GeGLU."""
