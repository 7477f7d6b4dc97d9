"""The signature and checks of `adam_step`."""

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
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    grad_scale: float = 1.0,
    max_exp_avg_sqs: Tensors | None = None,
    masters: Tensors | None = None,
) -> Bound:
    return bind_step(
        dict(params=params, grads=grads, exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs),
        dict(max_exp_avg_sqs=max_exp_avg_sqs, masters=masters),
        step=step,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
        grad_scale=grad_scale,
    )


CONTRACT = Contract("adam_step", bind)
