"""What the fused optimizers share: sorting parameters into kernel calls, and their state."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.torch_private import never_compiled
from kernel_loader.extensions.ops.optimizers.checks import checked_setting, dtypes_of_role
from kernel_loader.optim import _device, _handover, _settings, _shards, _state
from kernel_loader.optim._device import Scaling
from kernel_loader.optim._kinds import COUNTS, Kind, Plan, Share, lists_of
from kernel_loader.optim._repeats import Lists, Repeats
from kernel_loader.optim._scaling import unscale
from kernel_loader.optim._state import Group, State
from kernel_loader.optim._suitable import ops_take


class _Batch(NamedTuple):
    """One call of the op, and what changes in the optimizer once it is made."""

    share: Share
    lists: Lists
    settings: dict[str, Any]
    skips_itself: bool  # the device decides whether GradScaler's step is taken


class FusedOptimizer(torch.optim.Optimizer):
    _op: ClassVar[str]
    _settings: ClassVar[tuple[str, ...]]  # the keys of a group that the op takes
    _moments: ClassVar[Mapping[str, str]]  # each key of a state, and the op's name for its list
    _group_keys: ClassVar[tuple[str, ...]]  # what tells its saved groups from other optimizers'
    _torch_update: _handover.Update | None = None  # for the steps that the op does not take
    _takes_sparse: ClassVar[bool] = False
    _counts_steps: ClassVar[bool] = True
    _is_elementwise: ClassVar[bool] = True
    # GradScaler then leaves the unscaling to `step`, through `grad_scale` and `found_inf`.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        defaults |= _settings.plain(defaults)
        _settings.check_defaults(defaults)
        checked_setting("master_weights", defaults["master_weights"])
        super().__init__(params, {**defaults, _state.FORMAT_KEY: _state.FORMAT})
        self._plans: dict[int, Plan] = {}  # by the group's place

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            checked_setting("master_weights", param_group.get("master_weights"))
            param_group.update(_settings.plain(param_group))
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @never_compiled
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update each parameter that has a gradient. A step that is refused changes nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scaling = Scaling(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        capturing = _device.is_capturing(self.param_groups)
        with torch.set_grad_enabled(self.defaults.get("differentiable", False)):
            for group in self.param_groups if capturing else ():
                self._check_capture(group, scaling)
            if not _device.may_skip(self.param_groups, scaling) and scaling.found_inf:
                return loss
            divided = [self._divided(place, scaling) for place in range(len(self.param_groups))]
            batches = [batch for ours, _ in divided for batch in ours]
            torch_steps = any(others for _, others in divided)
            host_decides = torch_steps or not all(batch.skips_itself for batch in batches)
            if host_decides and _device.is_on_device(scaling.found_inf):
                if capturing:
                    raise _device.capture_error("torch's part of it reads found_inf on the host")
                if scaling.found_inf:
                    return loss
            # Each is checked before anything changes.
            calls = [b.share.kind.calls.prepare(b.lists, b.settings) for b in batches]
            for group, (_, others) in zip(self.param_groups, divided, strict=True):
                if others:
                    self._step_by_torch(group, others, scaling.grad_scale)
            for batch, call in zip(batches, calls, strict=True):
                call.launch()
                self._finish(batch)
            if scaling.grad_scale is not None:
                unscale(self.param_groups, scaling.grad_scale)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in torch, the step counts are on the host unless their group is capturable."""

        def bring_counts(_: Any, saved: dict[str, Any]) -> None:
            _state.bring_counts_to_host(saved)

        with self.register_state_dict_post_hook(bring_counts, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of ours or of torch's. One that does not fit changes nothing."""
        states: dict[Any, State] = {}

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

    def _moments_of(self, group: Group) -> list[str]:
        """The keys of `_moments` that this group's settings call for."""
        return list(self._moments)

    def _checked_settings(self, group: Group) -> dict[str, Any]:
        """Raises ValueError for values that the op does not take."""
        plain = _settings.plain(group)
        if isinstance(betas := plain.get("betas"), tuple):
            plain["betas"] = [beta.item() if isinstance(beta, Tensor) else beta for beta in betas]
        return {name: checked_setting(name, plain[name]) for name in self._settings}

    def _first_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """For parameters that have no moments yet, if it counts no steps."""
        return settings

    def _finish(self, batch: _Batch) -> None:
        params, counts = batch.share.lists["params"], batch.share.lists.get(COUNTS)
        if batch.lists["params"] is not params:
            torch.autograd.graph.increment_version(params)  # a shard has its own
        self.state.update(batch.share.new_states)
        if not counts:
            return
        if (found_inf := batch.settings.get("found_inf")) is not None:
            torch._foreach_add_(counts, (found_inf == 0).float(), alpha=1)
        elif batch.share.kind.counts_there:
            torch._foreach_add_(counts, 1)
        else:  # a number would be wrapped again for each of them
            torch._foreach_add_(counts, _state.new_step(1.0), alpha=1)

    def _check_capture(self, group: Group, scaling: Scaling) -> None:
        """Raise if a replay would leave something out, or repeat what must happen only once."""
        params = _state.with_gradients(group)
        if not group.get("capturable"):
            raise _device.capture_error(f"give {type(self).__name__} capturable=True")
        if any(map(_device.is_on_host, params)):
            raise _device.capture_error("a parameter is on the CPU")
        stay = ("lr", *Scaling._fields, *(["betas"] if self._torch_update else []))
        for name, value in ({n: group[n] for n in self._settings} | scaling._asdict()).items():
            if not (tensors := tensors_in(value)):
                continue
            if name not in stay:
                raise _device.capture_error(f"{name} is a tensor; it must be a number")
            if any(map(_device.is_on_host, tensors)):
                raise _device.capture_error(f"{name} is a CPU tensor, which a replay never reads")
        moments = self._moments_of(group)
        for param in params:
            state = self.state.get(param) or {}
            master = _state.has_master(param, group["master_weights"])
            if self._completed(state, param, moments, master, True) is not state:
                raise _device.capture_error("a replay would start the state anew; step once first")

    def _op_settings(
        self, group: Group, has_repeats: bool, scale: Any, staying: Mapping[str, Tensor]
    ) -> dict[str, Any] | None:
        """The op's numbers for this group, or None if only torch will do."""
        betas_stay = group.get("capturable") and any(
            map(_device.is_on_device, tensors_in(group.get("betas")))
        )
        if self._torch_update and (betas_stay or torch.is_grad_enabled()):
            return None
        try:
            if has_repeats:
                raise ValueError("params holds the same parameter twice")
            numbers = group | {"lr": 1.0} if "device_lr" in staying else group
            settings = self._checked_settings(numbers)
            if scale is not None and "device_grad_scale" not in staying:
                settings["grad_scale"] = checked_setting("grad_scale", scale)
            return settings
        except ValueError:
            if self._torch_update:
                return None
            raise

    def _divided(self, place: int, scaling: Scaling) -> tuple[list[_Batch], list[Tensor]]:
        """The calls of our op that a step of a group needs, and the parameters left to torch."""
        group, plan = self.param_groups[place], self._plans.get(place)
        capturable = bool(group.get("capturable"))
        may_overflow = _device.is_on_device(scaling.found_inf)
        outline = (self._moments_of(group), bool(group["master_weights"]), capturable, may_overflow)
        if plan and (shares := plan.shares(group["params"], self.state, outline)):
            stays, has_repeats = plan.stays, False
        elif params := _state.with_gradients(group):
            shares, stays = [], _device.keeps_settings(group, params)
            has_repeats = len(set(map(id, params))) < len(params)
        else:
            return [], []
        staying = _device.staying_settings(group, scaling) if stays else {}
        settings = self._op_settings(group, has_repeats, scaling.grad_scale, staying)
        if settings is None:
            params = _state.with_gradients(group)
            if not all(self._torch_takes(param.grad) for param in params):
                raise TypeError("grads is a sparse_coo tensor; it must be dense")
            return [], params
        others: list[Tensor] = []
        if not shares:
            shares, others = self._sorted(group, stays, stays and (capturable or may_overflow))
            if not others and not any(share.new_states for share in shares):
                self._plans[place] = Plan(group["params"], shares, outline, stays)
        return [self._batch(share, settings, staying) for share in shares], others

    def _sorted(
        self, group: Group, stays: bool, moves_counts: bool
    ) -> tuple[list[Share], list[Tensor]]:
        """By what one call must have in common; and those that the op does not take."""
        moments, master_weights = self._moments_of(group), group["master_weights"]
        alike: dict[tuple[Any, ...], dict[int, State]] = {}
        params, shares, others, new = group["params"], [], [], set()
        for place, param in enumerate(params):
            if (grad := param.grad) is None:
                continue
            stored = self.state.get(param) or {}
            if not ops_take(param, grad) and self._torch_takes(grad):
                others.append(param)
                continue
            master = _state.has_master(param, master_weights)
            counts_there = moves_counts or (stays and _device.is_on_device(stored.get("step")))
            state = self._completed(stored, param, moments, master, counts_there)
            if state is not stored:
                new.add(place)
            if self._counts_steps:
                step = None if counts_there else int(state["step"].item()) + 1
            else:
                step = 1 if moments and stored.get(moments[0]) is None else 2
            forms = tuple([(state[key].dtype, state[key].is_sparse) for key in moments])
            common = (step, master, forms, param.dtype, param.device, type(param), grad.dtype)
            alike.setdefault(common, {})[place] = state
        for (step, master, forms, dtype, *_), states in alike.items():
            own = [params[place] for place in states]
            lists = lists_of(own, [*states.values()], roles := self._roles(moments, master))
            usual = {(allowed, False) for allowed in dtypes_of_role("states", dtype)}
            if not usual.issuperset(forms) and self._torch_takes(lists["grads"][0]):
                others += own
                continue
            kind = Kind([*states], roles, step is None, Repeats(self._op))
            new_states = [(params[place], states[place]) for place in states if place in new]
            shares.append(Share(kind, lists, step, new_states))
        return shares, others

    def _roles(self, moments: list[str], master: bool) -> dict[str, str]:
        roles = {key: self._moments[key] for key in moments}
        if master:
            roles[_state.MASTER] = "masters"
        return roles | {"step": COUNTS} if self._counts_steps else roles

    def _batch(self, share: Share, settings: dict[str, Any], staying: dict[str, Tensor]) -> _Batch:
        lists = {role: tensors for role, tensors in share.lists.items() if role != COUNTS}
        if self._is_elementwise and _shards.are_sharded_alike(lists):
            lists = _shards.own_shards(lists)
        skips_itself = "found_inf" in staying
        if share.step is None:
            settings, lists[COUNTS] = settings | {"step": 1}, share.lists[COUNTS]
        elif self._counts_steps:
            settings = settings | {"step": checked_setting("step", share.step)}
        elif share.step == 1 and (first := self._first_settings(settings)) != settings:
            settings, skips_itself = first, False  # after a skipped step, the next is the first
        placed = _device.placed_for(share.lists["params"][0], staying) if staying else {}
        return _Batch(share, lists, settings | placed, skips_itself)

    def _torch_takes(self, grad: Tensor) -> bool:
        """If not, the op refuses the step, and does so before anything has changed."""
        return self._torch_update is not None and (self._takes_sparse or not grad.is_sparse)

    def _step_by_torch(self, group: Group, params: list[Tensor], scale: Tensor | None) -> None:
        # torch's SGD makes its own buffers, from the first gradient.
        moments, states = self._moments_of(group) if self._counts_steps else [], {}
        for param in params:
            master = _state.has_master(param, group["master_weights"])
            states[param] = self._completed(self.state.get(param) or {}, param, moments, master)
        assert self._torch_update is not None
        _handover.step(self._torch_update, group | _settings.plain(group), states, scale)
        self.state.update((param, state) for param, state in states.items() if state)

    def _completed(
        self, state: State, param: Tensor, moments: list[str], master: bool, on_device: bool = False
    ) -> State:
        """The state itself if it lacks nothing, or else a copy with the missing entries.

        `on_device` is about the step count.
        """
        missing = {}
        if self._counts_steps and on_device:
            if (count := _device.count_beside(param, state.get("step"))) is not state.get("step"):
                missing["step"] = count
        elif self._counts_steps and "step" not in state:
            missing["step"] = _state.new_step()
        for key in moments:
            if state.get(key) is None:
                missing[key] = torch.zeros_like(param, dtype=_state.moment_dtype(param, master))
        if master and _state.MASTER not in state:
            missing[_state.MASTER] = param.to(torch.float32)
        return state | missing if missing else state

    def _restored(self, saved: dict[str, Any]) -> tuple[list[Group], dict[Any, State]]:
        _state.check_outline(saved, len(self.param_groups))
        listed = {key for stored in saved["param_groups"] for key in stored["params"]}
        groups, states = [], {k: v for k, v in saved["state"].items() if k not in listed}
        for stored, current in zip(saved["param_groups"], self.param_groups, strict=True):
            groups.append(group := _state.restored_group(stored, current))
            needed = [*self._moments_of(group), "step"] if self._counts_steps else []
            for key, param in zip(stored["params"], current["params"], strict=True):
                entry = saved["state"].get(key, {})
                state = _state.restored_state(
                    entry, param, [*self._moments], group["master_weights"]
                )
                if "step" in state and group.get("capturable") and not param.is_cpu:
                    state["step"] = _device.count_beside(param, state["step"])
                if state:
                    self._refuse_lack([name for name in needed if name not in state])
                    states[param] = state
            # Older releases of torch, and other libraries' Adams, save no flags at all.
            flags = () if "maximize" in stored else ("amsgrad", "bias_correction")
            self._refuse_lack([k for k in self._group_keys if k not in stored and k not in flags])
        return groups, states

    def _refuse_lack(self, lacking: list[str]) -> None:
        if lacking:
            raise ValueError(
                f"state_dict lacks {' and '.join(lacking)}; "
                f"it is not from an optimizer like {type(self).__name__}"
            )
