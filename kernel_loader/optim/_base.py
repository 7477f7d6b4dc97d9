"""What the fused optimizers share: sorting parameters into kernel calls, and their state."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from kernel_loader._ops import kernel
from kernel_loader.extensions.optimizer_step.checks import checked_setting
from kernel_loader.optim import _state

Group = dict[str, Any]
State = dict[str, Any]


class _Batch(NamedTuple):
    """Parameters that one call updates, and what their states become once it has."""

    params: list[Tensor]
    states: list[State]
    arguments: dict[str, Any]


class FusedOptimizer(torch.optim.Optimizer):
    _op: ClassVar[str]
    _settings: ClassVar[tuple[str, ...]]  # the keys of a group that the op takes
    _moments: ClassVar[Mapping[str, str]]  # each key of a state, and the op's name for its list
    _counts_steps: ClassVar[bool] = True
    # GradScaler then leaves the unscaling to `step`, through `grad_scale` and `found_inf`.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        self._check_group(defaults)
        super().__init__(params, {**defaults, _state.FORMAT_KEY: _state.FORMAT})

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        params = param_group["params"]
        if len(set(params)) < len(params):
            self.param_groups.pop()
            raise ValueError("params holds the same parameter twice")

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update each parameter that has a gradient. A step that is refused changes nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", None):
            return loss
        scale = getattr(self, "grad_scale", None)
        scaling = {} if scale is None else {"grad_scale": float(scale)}
        with torch.no_grad():
            batches = [batch for group in self.param_groups for batch in self._batches(group)]
            for batch in batches[1:]:  # checks all before the first call changes anything
                kernel(self._op).select(**batch.arguments, **scaling)
            for batch in batches:
                kernel(self._op)(**batch.arguments, **scaling)
                self.state.update((p, s) for p, s in zip(*batch[:2], strict=True) if s)
                if self._counts_steps:
                    steps = [state["step"] for state in batch.states]
                    torch._foreach_add_(steps, _state.new_step(1.0), alpha=1)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of ours or of torch's. One that does not fit changes nothing."""
        states: dict[Tensor, State] = {}

        # torch would round each state to its parameter's dtype, so it is handed only the groups.
        def take_states(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups, restored = self._restored(saved)
            states.update(restored)
            return {"state": {}, "param_groups": groups}

        def put_states(_: Any) -> None:
            self.state.update(states)

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _check_group(self, group: Group) -> None:
        for name in (*self._settings, "master_weights"):
            checked_setting(name, group[name])

    def _moments_of(self, group: Group) -> list[str]:
        """The keys of `_moments` that this group's settings call for."""
        return list(self._moments)

    def _call_settings(self, group: Group, step: int) -> dict[str, Any]:
        return {name: group[name] for name in self._settings} | {"step": step}

    def _batches(self, group: Group) -> Iterator[_Batch]:
        moments, master_weights = self._moments_of(group), group["master_weights"]
        alike: dict[tuple[Any, ...], list[tuple[Tensor, Tensor, State]]] = {}
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            state = self.state.get(param) or {}
            if self._counts_steps:
                step = int(state["step"].item()) + 1 if "step" in state else 1
            else:
                step = 2 if moments and state.get(moments[0]) is not None else 1
            master = _state.has_master(param, master_weights)
            state = self._completed(state, param, moments, master)
            dtypes = [state[key].dtype for key in moments]
            kind = (step, master, param.device, type(param), param.dtype, grad.dtype, *dtypes)
            alike.setdefault(kind, []).append((param, grad, state))
        for (step, master, *_), members in alike.items():
            params, grads, states = map(list, zip(*members, strict=True))
            lists = {self._moments[key]: [state[key] for state in states] for key in moments}
            if master:
                lists["masters"] = [state[_state.MASTER] for state in states]
            arguments = dict(
                params=params, grads=grads, **lists, **self._call_settings(group, step)
            )
            yield _Batch(params, states, arguments)

    def _completed(self, state: State, param: Tensor, moments: list[str], master: bool) -> State:
        """The state itself if it lacks nothing, or else a copy with the missing entries."""
        missing = {}
        if self._counts_steps and "step" not in state:
            missing["step"] = _state.new_step()
        for key in moments:
            if state.get(key) is None:
                missing[key] = torch.zeros_like(param, dtype=_state.moment_dtype(param, master))
        if master and _state.MASTER not in state:
            missing[_state.MASTER] = param.to(torch.float32)
        return state | missing if missing else state

    def _restored(self, saved: dict[str, Any]) -> tuple[list[Group], dict[Tensor, State]]:
        if len(saved["param_groups"]) != len(self.param_groups):
            raise ValueError(
                f"state_dict has {len(saved['param_groups'])} parameter groups, "
                f"where the optimizer has {len(self.param_groups)}"
            )
        groups, states = [], {}
        for stored, current in zip(saved["param_groups"], self.param_groups, strict=True):
            groups.append(group := _state.restored_group(stored, current))
            self._check_group(group)
            needed = [*self._moments_of(group), "step"] if self._counts_steps else []
            for key, param in zip(stored["params"], current["params"], strict=True):
                entry = saved["state"].get(key, {})
                state = _state.restored_state(
                    entry, param, [*self._moments], group["master_weights"]
                )
                if state and (lacking := [name for name in needed if name not in state]):
                    raise ValueError(
                        f"state_dict lacks {' and '.join(lacking)}; "
                        f"it is not from an optimizer like {type(self).__name__}"
                    )
                if state:
                    states[param] = state
        return groups, states
