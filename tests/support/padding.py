"""How many tokens an encoder computes."""

import contextlib
from unittest import mock

from kernel_loader import record_calls
from kernel_loader.integrations.transformers.attention import function


@contextlib.contextmanager
def attended_rows():
    """The numbers of queries in the calls of our attention. A hook would stop the skipping."""
    rows, kernel = set(), function.kernel

    def counting(op):
        def call(q, *args, **keywords):
            rows.add(q.shape[:-2].numel())
            return kernel(op)(q, *args, **keywords)

        return call

    with mock.patch.object(function, "kernel", counting), record_calls():  # so nothing is replayed
        yield rows
