"""Sorting tokens by the experts that they are routed to."""
