"""Learning what a foreign layer computes by recording it, and running that on fused calls.

`record` runs the layer's code on stand-ins, and notes each fact that the code read. `fusions`
finds our ops among the steps, with `formulas` confirming the values. `programs` keeps the result,
and uses it for a call only while all of those facts hold.
"""
