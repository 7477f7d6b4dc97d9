"""The optimizers. Their arguments and defaults are torch's, where torch has the optimizer."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from kernel_loader.extensions.ops.optimizers.checks import check_nesterov
from kernel_loader.optim import _handover
from kernel_loader.optim._base import FusedOptimizer
from kernel_loader.optim._settings import given
from kernel_loader.optim._state import Group

_MOMENTS = {"exp_avg": "exp_avgs", "exp_avg_sq": "exp_avg_sqs"}


class FusedAdam(FusedOptimizer):
    """`torch.optim.Adam`. `master_weights` keeps a float32 copy of each half parameter."""

    _op = "adam_step"
    _settings = ("lr", "betas", "eps", "weight_decay", "maximize", "decoupled_weight_decay")
    _moments: ClassVar = _MOMENTS | {"max_exp_avg_sq": "max_exp_avg_sqs"}
    _group_keys = ("lr", "betas", "eps", "weight_decay", "amsgrad")
    _torch_update = staticmethod(_handover.adam_update)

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
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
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
            **given(
                foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused
            ),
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
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        options = dict(
            maximize=maximize, decoupled_weight_decay=True, master_weights=master_weights
        )
        options |= given(
            foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused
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
    _group_keys = ("lr", "momentum", "dampening", "weight_decay")
    _torch_update = staticmethod(_handover.sgd_update)
    _takes_sparse = True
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
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        check_nesterov(nesterov, momentum, dampening)
        rates = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        flags = dict(nesterov=nesterov, maximize=maximize, master_weights=master_weights)
        flags |= given(
            foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused
        )
        super().__init__(params, **rates, **flags)

    def _checked_settings(self, group: Group) -> dict[str, Any]:
        settings = super()._checked_settings(group)
        check_nesterov(settings["nesterov"], settings["momentum"], settings["dampening"])
        return settings

    def _moments_of(self, group: Group) -> list[str]:
        return list(self._moments) if group["momentum"] else []

    def _first_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {"dampening": 0.0}  # torch starts the buffer at the gradient, undamped


class FusedLAMB(FusedOptimizer):
    """LAMB: AdamW's move, scaled for each tensor to `lr` times the norm of its weights."""

    _op = "lamb_step"
    _settings = ("lr", "betas", "eps", "weight_decay", "bias_correction", "maximize")
    _moments = _MOMENTS
    _group_keys = ("lr", "betas", "eps", "weight_decay", "bias_correction")
    _is_elementwise = False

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
        capturable: bool = False,
    ) -> None:
        flags = dict(
            bias_correction=bias_correction, maximize=maximize, master_weights=master_weights
        )
        flags |= given(capturable=capturable)
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **flags)

    def add_param_group(self, param_group: Group) -> None:
        """torch has no LAMB to hand a step to, so what the op would refuse is refused at once."""
        if isinstance(param_group, dict):
            self._checked_settings(self.defaults | param_group)
        super().add_param_group(param_group)
        params = param_group["params"]
        if len(set(params)) < len(params):
            self.param_groups.pop()
            raise ValueError("params holds the same parameter twice")
