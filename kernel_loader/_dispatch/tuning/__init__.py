"""The times that `kernel-loader tune` measured: what they mean for ranking, and their file."""
