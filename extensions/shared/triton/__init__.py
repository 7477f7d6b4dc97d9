"""What our Triton kernels share. Only their own modules import it, since it needs Triton."""
