"""Holding backends to their op: sample calls, the accuracy rule, and rivals to time."""
