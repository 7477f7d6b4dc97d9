"""Optimizers on CPU tensors that pass for an accelerator's, and a stand-in for its graphs."""

import contextlib

import torch
from torch.nn import Parameter
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from kernel_loader.extensions.ops.optimizers.textbook import textbook_lamb
from kernel_loader.optim import FusedAdam, FusedAdamW, FusedLAMB, FusedSGD, _device
from tests.support.operators import Operators

OPTIONS = {
    FusedAdam: dict(amsgrad=True, weight_decay=0.1, eps=1e-3),
    FusedAdamW: dict(maximize=True, weight_decay=0.1),
    FusedSGD: dict(momentum=0.9, dampening=0.25),
    FusedLAMB: dict(betas=(0.9, 0.999), eps=1e-6, weight_decay=0.1),
}


def pretend_device(monkeypatch):
    monkeypatch.setattr(_device, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(_device, "_READ_SETTINGS_FREELY", ("cpu",))


@contextlib.contextmanager
def capturing(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield


class Graph(Operators):
    """A replay repeats each operator, with the same numbers and memory. A capture runs too."""

    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace != "profiler" and not func.is_view:
            self.nodes.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.nodes:
            fresh = func(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


class TextbookLamb(torch.optim.Optimizer):
    def __init__(self, params, **settings):
        super().__init__(params, settings)

    def step(self):
        (group,) = self.param_groups
        settings = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
        for param in (param for param in group["params"] if param.grad is not None):
            step, *moments = self.state[param] or (1, *torch.zeros(2, *param.shape).double())
            textbook_lamb(param.detach(), param.grad, *moments, step=step, **settings)
            self.state[param] = (step + 1, *moments)


STOCK = {
    FusedAdam: torch.optim.Adam,
    FusedAdamW: torch.optim.AdamW,
    FusedSGD: torch.optim.SGD,
    FusedLAMB: TextbookLamb,
}


class Twins:
    """One of our optimizers, with masters, beside a stock one in float64."""

    def __init__(self, kind, dtype, lr=0.1, **keywords):
        self.random = torch.Generator().manual_seed(0)
        self.params = [Parameter(self._drawn(shape, dtype)) for shape in [(37,), (3, 5), ()]]
        self.exact = [Parameter(param.detach().double()) for param in self.params]
        self.ours = kind(self.params, lr=lr, master_weights=True, **OPTIONS[kind], **keywords)
        self.stock = STOCK[kind](self.exact, lr=float(lr), **OPTIONS[kind])
        for param in self.params:
            param.grad = torch.zeros_like(param)

    def next_gradients(self, scale=1.0, overflows=False):
        """In the same memory. The stock optimizer takes its step at once."""
        for param, exact in zip(self.params, self.exact, strict=True):
            if param.grad is None:
                exact.grad = None
                continue
            param.grad.copy_(self._drawn(param.shape, param.dtype) * scale)
            exact.grad = param.grad.double() / float(scale)
        if overflows:
            self.params[0].grad[3] = torch.inf
        else:
            self.stock.param_groups[0]["lr"] = float(self.ours.param_groups[0]["lr"])
            self.stock.step()

    def assert_agree(self):
        weights = [self.ours.state[p].get("master_param", p) for p in self.params]
        assert_close([w.double() for w in weights], self.exact, rtol=2e-6, atol=2e-6)
        assert_close(self.params, [w.to(self.params[0].dtype) for w in weights], rtol=0, atol=0)

    def _drawn(self, shape, dtype):
        return torch.randn(shape, generator=self.random).to(dtype)


def assert_replays_follow(kind, dtype, monkeypatch):
    """With a changing rate and scale, a skipped step, and one parameter that starts later."""
    rate, scale, found_inf = torch.tensor(0.1), torch.tensor(4.0), torch.tensor(0.0)
    twins = Twins(kind, dtype, rate, capturable=True)
    optimizer, late = twins.ours, twins.params[1]
    optimizer.grad_scale, optimizer.found_inf = scale, found_inf
    for grad in (None, late.grad):
        late.grad = grad
        twins.next_gradients(scale)
        optimizer.step()
    twins.next_gradients(scale)
    with capturing(monkeypatch), Graph() as graph:
        optimizer.step()
    assert not graph.host_reads
    for overflows in (False, True, False):
        rate.mul_(0.5), scale.mul_(2), found_inf.fill_(2 * overflows)
        twins.next_gradients(scale, overflows)
        graph.replay()
    twins.assert_agree()
    if kind is not FusedSGD:
        assert [optimizer.state[param]["step"] for param in twins.params] == [5, 4, 5]
    return graph
