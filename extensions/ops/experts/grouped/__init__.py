"""`grouped_linear`: each run of rows times its own expert's matrix."""
