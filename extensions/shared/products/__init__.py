"""What the ops that multiply by a weight share."""
