"""Where the real tokens of a padded or packed batch are."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.arguments import INDEX_DTYPES, check_dtype, whole_number
from kernel_loader.extensions.core.modes import is_traced, refuse_host_read
from kernel_loader.extensions.core.torch_private import functorch_active
from kernel_loader.extensions.core.waiting import check_without_waiting, is_capturing


@dataclass(frozen=True, eq=False)
class SeqLenInfo:
    """The sequences of a batch. Make one with `materialize` or `from_lengths`.

    `indices` are the real tokens' positions in the flattened `(B, S)` batch; None means that each
    row's real tokens come first. `cu_seqlens` are the `B + 1` running totals, from 0.

    While a device graph is captured, give only `cu_seqlens` and a bound as `max_seqlen`. The graph
    then follows that tensor.
    """

    __module__ = "kernel_loader"  # the name that pickles hold

    seqlens: Sequence[int] = None  # type: ignore[assignment]
    indices: Tensor | None = None
    max_seqlen: int = None  # type: ignore[assignment]
    cu_seqlens: Tensor = None  # type: ignore[assignment]

    _is_unread: ClassVar[bool] = False

    def __post_init__(self) -> None:
        """Check that the fields agree, and derive those that were left out."""
        if self.seqlens is None and self.cu_seqlens is None:
            raise ValueError("SeqLenInfo needs seqlens or cu_seqlens")
        has_only_totals = self.seqlens is None and self.indices is None
        if has_only_totals and self.max_seqlen is not None and _is_captured(self.cu_seqlens):
            fields = vars(self._unread(self.cu_seqlens, self.max_seqlen))
            object.__setattr__(self, "__dict__", fields)
            object.__setattr__(self, "__class__", _UnreadInfo)
            return
        given = None if self.cu_seqlens is None else _integers("cu_seqlens", self.cu_seqlens)
        if self.seqlens is None and given is not None:
            lengths = [end - start for start, end in itertools.pairwise(given)]
        else:
            lengths = _integers("seqlens", self.seqlens)
        if min(lengths, default=0) < 0:
            source = "cu_seqlens" if self.seqlens is None else "seqlens"
            raise ValueError(f"{source} gives a negative length, {min(lengths)}")
        totals = [0, *itertools.accumulate(lengths)]
        if given not in (None, totals):
            raise ValueError(f"cu_seqlens is {given}, but the lengths add up to {totals}")
        longest = max(lengths, default=0)
        if self.max_seqlen is not None and whole_number("max_seqlen", self.max_seqlen) < longest:
            raise ValueError(
                f"max_seqlen is {self.max_seqlen}, but a sequence has {longest} tokens"
            )
        sources = (self.cu_seqlens, self.indices, self.seqlens)
        device = next((s.device for s in sources if isinstance(s, Tensor)), None)
        vars(self).update(
            seqlens=lengths,
            max_seqlen=longest,
            cu_seqlens=torch.tensor(totals, dtype=torch.int32, device=device),
            _widths=_widths(self.indices, lengths),
        )
        self._leave_inference_mode()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_copies"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._leave_inference_mode()

    def _leave_inference_mode(self) -> None:
        """A training call saves these tensors for backward, which torch refuses to do otherwise."""
        if is_compiling():
            return
        for name in ("indices", "cu_seqlens"):
            if (tensor := getattr(self, name)) is not None and tensor.is_inference():
                with torch.inference_mode(False):
                    vars(self)[name] = tensor.clone()

    @classmethod
    def materialize(
        cls,
        attn_mask: Tensor | None = None,
        size: Sequence[int] | None = None,
        device: torch.device | str | None = None,
    ) -> "SeqLenInfo":
        """From a `(B, S)` padding mask, in which nonzero is a real token, or from a full `size`."""
        if attn_mask is None and size is not None:
            attn_mask = torch.ones(tuple(size[:2]), dtype=torch.bool, device=device)
        if not isinstance(attn_mask, Tensor):
            raise TypeError(f"the padding mask must be a tensor, not {type(attn_mask).__name__}")
        if attn_mask.dim() != 2:
            raise ValueError(f"the padding mask has shape {tuple(attn_mask.shape)}, needs (B, S)")
        _before_reading("the padding mask", attn_mask)
        real = (attn_mask != 0).to(device or attn_mask.device)
        info = cls(real.sum(1).tolist(), real.flatten().nonzero().flatten())
        vars(info)["_widths"] = (real.shape[1], real.shape[1])
        return info

    @classmethod
    def from_lengths(cls, lengths: Sequence[int] | Tensor) -> "SeqLenInfo":
        """For packed sequences, or for a batch that is padded on the right."""
        return cls(lengths)  # type: ignore[arg-type]

    @staticmethod
    def _unread(cu_seqlens: Tensor, max_seqlen: int) -> "SeqLenInfo":
        """Sequences whose lengths stay on their device, unless someone asks for `seqlens`.

        `max_seqlen` is only an upper bound, and backends must guard against bad totals. Packed
        tokens may follow the last total: they give zeros, zero gradients and an lse of `-inf`.
        """
        return _UnreadInfo(cu_seqlens=cu_seqlens, max_seqlen=max_seqlen)

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """`cu_seqlens` and `indices` on a device. A copy waits for it, and so is made only once."""
        starts, indices = self.cu_seqlens, self.indices
        if starts.device == device and (indices is None or indices.device == device):
            return starts, indices
        if is_traced() or functorch_active():
            return starts.to(device), None if indices is None else indices.to(device)
        copies = vars(self).setdefault("_copies", {})
        if device in copies:
            return copies[device]  # type: ignore[no-any-return]
        with torch.inference_mode(False):
            made = starts.to(device), None if indices is None else indices.to(device)
        if type(made[0]) is Tensor:  # a fake one would outlive its mode
            copies[device] = made
        return made

    def _guard(self, name: str, tokens: Tensor) -> None:
        """What `_check_fits` leaves to the device, for a backend whose kernel does not check."""
        if not self._is_unread:
            return
        starts = self._on(tokens.device)[0]
        packed = tokens.dim() == 3
        lengths = starts.diff()
        fits = (lengths >= 0) & (lengths <= self.max_seqlen)
        fits = fits & (starts[1:] <= tokens.shape[0] if packed else lengths <= tokens.shape[1])
        message = (
            f"{name} has totals that do not rise from 0, or that exceed max_seqlen or the tokens"
        )
        check_without_waiting(fits.all() & (starts[0] == 0), message)

    def _check_fits(self, name: str, tensor_name: str, shape: Sequence[int]) -> None:
        if len(shape) == 3:
            if sum(self.seqlens) != shape[0]:
                raise ValueError(
                    f"{name} covers {sum(self.seqlens)} tokens, but {tensor_name} has {shape[0]}"
                )
            return
        least, most = vars(self)["_widths"]
        if len(self.seqlens) != shape[0] or not least <= shape[1] <= most:
            raise ValueError(
                f"{name} describes {len(self.seqlens)} sequences in rows of "
                f"{least if least == most else f'at least {least}'} positions, which does not fit "
                f"{tensor_name} with (B, S) = {tuple(shape[:2])}"
            )


class _UnreadInfo(SeqLenInfo):
    _is_unread = True

    # torch 2.6, when it compiles, passes every field of a dataclass.
    def __init__(self, *, cu_seqlens: Tensor, max_seqlen: int, **other_fields: None) -> None:
        if not isinstance(cu_seqlens, Tensor):
            raise TypeError(f"cu_seqlens must be a tensor, not {type(cu_seqlens).__name__}")
        if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
            raise ValueError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}, needs (B + 1,)")
        if cu_seqlens.dtype != torch.int32:
            check_dtype("cu_seqlens", cu_seqlens, INDEX_DTYPES)
            cu_seqlens = cu_seqlens.clamp(-1, 2**31 - 1).int()  # so that a bad total stays bad
        if whole_number("max_seqlen", max_seqlen) < 0:
            raise ValueError(f"max_seqlen is {max_seqlen}; it must not be negative")
        if not is_compiling() and cu_seqlens.is_inference() and torch.is_grad_enabled():
            cu_seqlens = cu_seqlens.clone()  # or torch would not save it for backward
        object.__setattr__(self, "cu_seqlens", cu_seqlens.contiguous())
        object.__setattr__(self, "max_seqlen", whole_number("max_seqlen", max_seqlen))

    @functools.cached_property
    def seqlens(self) -> Sequence[int]:
        if _is_captured(self.cu_seqlens):
            raise RuntimeError(
                "the lengths of these sequences are needed on the host, "
                "which a device graph cannot capture; another backend may not need them"
            )
        return SeqLenInfo(cu_seqlens=self.cu_seqlens, max_seqlen=self.max_seqlen).seqlens

    @property
    def _plan_key(self) -> tuple[int, int]:
        return self.cu_seqlens.shape[0], self.max_seqlen

    def __repr__(self) -> str:
        return f"<SeqLenInfo of {len(self.cu_seqlens) - 1} unread lengths up to {self.max_seqlen}>"

    def _check_fits(self, name: str, tensor_name: str, shape: Sequence[int]) -> None:
        sequences = self.cu_seqlens.shape[0] - 1
        if len(shape) == 4 and sequences != shape[0]:
            raise ValueError(
                f"{name} describes {sequences} sequences, but {tensor_name} has {shape[0]}"
            )


def _is_captured(value: object) -> bool:
    return isinstance(value, Tensor) and is_capturing(value.device)


def _before_reading(name: str, tensor: Tensor) -> None:
    refuse_host_read(name, tensor)
    if _is_captured(tensor):
        raise RuntimeError(
            f"{name} is read on the host, which a device graph cannot capture; "
            "use SeqLenInfo(cu_seqlens=..., max_seqlen=...) or an attn_mask"
        )


def _integers(name: str, values: Any) -> list[int]:
    if isinstance(values, Tensor):
        if values.dim() != 1:
            raise ValueError(f"{name} has shape {tuple(values.shape)}; it must be one-dimensional")
        _before_reading(name, values)
        values = values.tolist()
    if not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a sequence of integers, not {type(values).__name__}")
    return [whole_number(f"each of {name}", value) for value in values]


def _widths(indices: Tensor | None, lengths: list[int]) -> tuple[int, int]:
    """The least and greatest padded length for which every index falls in its own row."""
    least, most = max(lengths, default=0), 1 << 62
    if indices is None:
        return least, most
    if not isinstance(indices, Tensor):
        raise TypeError(f"indices must be a tensor, not {type(indices).__name__}")
    check_dtype("indices", indices, INDEX_DTYPES)
    if indices.shape != (sum(lengths),):
        raise ValueError(f"indices has shape {tuple(indices.shape)}, needs ({sum(lengths)},)")
    _before_reading("indices", indices)
    values = indices.cpu()
    if (values[:1] < 0).any() or (values.diff() <= 0).any():
        raise ValueError("indices must be increasing, and not negative")
    for row, own in enumerate(values.split(lengths) if lengths else ()):
        if len(own):
            least = max(least, int(own[-1]) // (row + 1) + 1)
            most = min(most, int(own[0]) // row) if row else most
    return least, most
