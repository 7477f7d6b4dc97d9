"""The optimizers. Their arguments and defaults are torch's, where torch has the optimizer."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from kernel_loader.extensions.sgd_step.contract import check_nesterov
from kernel_loader.optim._base import FusedOptimizer, Group

_MOMENTS = {"exp_avg": "exp_avgs", "exp_avg_sq": "exp_avg_sqs"}


class FusedAdam(FusedOptimizer):
    """`torch.optim.Adam`. `master_weights` keeps a float32 copy of each half parameter."""

    _op = "adam_step"
    _settings = ("lr", "betas", "eps", "weight_decay", "maximize", "decoupled_weight_decay")
    _moments: ClassVar = _MOMENTS | {"max_exp_avg_sq": "max_exp_avg_sqs"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        master_weights: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
            master_weights=master_weights,
        )

    def _moments_of(self, group: Group) -> list[str]:
        return list(self._moments if group["amsgrad"] else _MOMENTS)


class FusedAdamW(FusedAdam):
    """`torch.optim.AdamW`. `master_weights` keeps a float32 copy of each half parameter."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        master_weights: bool = False,
    ) -> None:
        options = dict(
            maximize=maximize, decoupled_weight_decay=True, master_weights=master_weights
        )
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # still AdamW after loading the state of an Adam
            group["decoupled_weight_decay"] = True


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD`. `master_weights` keeps a float32 copy of each half parameter."""

    _op = "sgd_step"
    _settings = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
    _moments: ClassVar = {"momentum_buffer": "momentum_buffers"}
    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        master_weights: bool = False,
    ) -> None:
        rates = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        flags = dict(nesterov=nesterov, maximize=maximize, master_weights=master_weights)
        super().__init__(params, **rates, **flags)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_nesterov(group["nesterov"], group["momentum"], group["dampening"])

    def _moments_of(self, group: Group) -> list[str]:
        return list(self._moments) if group["momentum"] else []

    def _call_settings(self, group: Group, step: int) -> dict[str, Any]:
        settings = {name: group[name] for name in self._settings}
        # torch starts the buffer at the first gradient, undamped.
        return settings | {"dampening": 0.0} if step == 1 else settings


class FusedLAMB(FusedOptimizer):
    """LAMB: AdamW's move, scaled for each tensor to `lr` times the norm of its weights."""

    _op = "lamb_step"
    _settings = ("lr", "betas", "eps", "weight_decay", "bias_correction", "maximize")
    _moments = _MOMENTS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        bias_correction: bool = True,
        maximize: bool = False,
        master_weights: bool = False,
    ) -> None:
        flags = dict(
            bias_correction=bias_correction, maximize=maximize, master_weights=master_weights
        )
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **flags)
