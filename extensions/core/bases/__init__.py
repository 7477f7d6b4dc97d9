"""The base classes of backends."""
