"""`patch`, `quantize` and `describe`, for any module."""
