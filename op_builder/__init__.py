"""How native code is compiled, cached and opened. Internal; knows no op."""
