"""Classes that join a user's subclass of one of torch's layers to our quantized form of it."""

import copyreg
import functools
from typing import Any

from torch.nn import Linear

from kernel_loader._stored import stored


@stored
@functools.cache
def subclass_on(base: Any, stock: Any) -> Any:
    """It keeps the name and members of `stock`, and their `super()` reaches those of `base`."""
    members = {"_float_class": stock, "__module__": __name__}
    parent: Any = type(stock)
    made = _pickling_metaclass(parent)(stock.__name__, (stock, base), members)
    made._multiplies = issubclass(stock, Linear) and made.forward is not base.forward
    return made


@functools.cache
def _pickling_metaclass(parent: type) -> Any:
    """No name leads to such a class, so a pickle holds the call that makes it."""
    metaclass = type("Joined", (parent,), {})
    copyreg.pickle(metaclass, lambda made: (subclass_on, made.__bases__[::-1]))
    return metaclass
