"""The signature and checks of `lamb_step`."""

from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.optimizer_step.checks import Tensors, bind_step


def bind(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    bias_correction: bool = True,
    weight_decay: float = 0.0,
    maximize: bool = False,
    grad_scale: float = 1.0,
    masters: Tensors | None = None,
) -> Bound:
    lists = dict(params=params, grads=grads, exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs)
    moments = dict(step=step, betas=betas, eps=eps, bias_correction=bias_correction)
    others = dict(lr=lr, weight_decay=weight_decay, maximize=maximize, grad_scale=grad_scale)
    return bind_step(lists, dict(masters=masters), **moments, **others)


CONTRACT = Contract("lamb_step", bind)
