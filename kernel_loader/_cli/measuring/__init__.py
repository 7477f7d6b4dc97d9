"""Timing kernels: behind `kernel-loader bench` and `tune`, and the scripts in benchmarks/."""
