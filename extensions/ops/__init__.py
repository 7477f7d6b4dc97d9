"""One folder for each family of ops. No family imports another."""
