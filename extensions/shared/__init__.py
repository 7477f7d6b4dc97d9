"""Code that several families of ops use."""
