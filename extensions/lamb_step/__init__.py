"""One step of LAMB, in place."""
