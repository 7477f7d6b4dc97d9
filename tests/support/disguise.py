"""CPU tensors that say that they are on another device."""

import functools

import torch


def on(kind, x):
    return x.as_subclass(_tensor_type(kind))


@functools.cache
def _tensor_type(kind):
    facts = {"device": torch.device(kind, 0), "is_cpu": False, "is_cuda": kind == "cuda"}
    return type("Disguised", (torch.Tensor,), facts)


class GpuFunctions(torch.overrides.TorchFunctionMode):
    """Runs stand-ins for torch's functions, and makes on the CPU what is asked for on a device."""

    def __init__(self, stand_ins):
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: x for name, x in (kwargs or {}).items() if name != "device"}
        return self._stand_ins.get(function, function)(*args, **kwargs)
