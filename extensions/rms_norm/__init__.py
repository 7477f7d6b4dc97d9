"""Each row over its root mean square, times a weight."""
