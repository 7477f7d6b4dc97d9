"""Every private name of torch that we use, so that a new torch is checked against one file.

Most are bound to torch's own C functions, which costs a hot path no call in Python. aten's private
operators stay with the adapters that call them, and so do the attributes of an `nn.Module`.
op_builder/isa.py, which cannot import this, asks `torch.cpu` itself where glibc has no answer.
"""

import contextlib
import ctypes
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])
_core: Any = torch._C

# Tensors.

has_storage = torch._C._has_storage
is_alias_of = _core._is_alias_of
is_zero_tensor = Tensor._is_zerotensor
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
HANDLE = "_cdata"  # the attribute that native kernels are given; see `has_known_handles`


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


# A build of torch 2.6 for CPUs cannot tell, and then no memory counts as free.
_users_of: Any = getattr(_core, "_storage_Use_Count", lambda storage: None)


def is_only_view(tensor: Tensor) -> bool:
    """Whether no other tensor lies in its memory."""
    storage = tensor.untyped_storage()
    return bool(_users_of(storage._cdata) == 2)  # the tensor's, and Python's


def is_unused(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor lies in it."""
    return bool(_users_of(storage._cdata) == 1)


def has_known_handles() -> bool:
    """Whether `HANDLE` is what a handle of torch's C interface points at, as kernels assume."""
    tensor = torch.empty(0, device="cpu")
    opened = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        capsule = _core._aoti.unsafe_alloc_void_ptr_from_tensor(tensor)
        handle = ctypes.c_void_p(opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None))
        found = ctypes.cast(handle, ctypes.POINTER(ctypes.c_size_t))[0]
        c_library().aoti_torch_delete_tensor_object(handle)
        return bool(found == getattr(tensor, HANDLE))
    except (AttributeError, TypeError, ValueError):
        return False


# Nested arguments.

tree_leaves = _pytree.tree_leaves
tree_leaves_with_path = _pytree.tree_leaves_with_path
tree_map_only = _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
path_text = _pytree.keystr


def children_of(structure: Any) -> list[Any]:
    return [*(structure.children() if hasattr(structure, "children") else structure.children_specs)]


# Modes, tracers and transforms.

TorchDispatchMode = _python_dispatch.TorchDispatchMode
functorch_active = torch._C._are_functorch_transforms_active
jit_tracing = torch._C._is_tracing
profiling = torch._C._autograd._profiler_enabled
function_modes = torch._C._len_torch_function_stack  # how many
function_mode_stack: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
dispatch_modes = torch._C._len_torch_dispatch_stack
dispatch_mode_stack = _python_dispatch._get_current_dispatch_mode_stack
has_modes_before_dispatch = functools.partial(  # which have a stack of their own, as export's do
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch
)
without_dispatch_modes = _python_dispatch._disable_current_modes
without_transforms = pyfunctorch.temporarily_clear_interpreter_stack
_MODE_KEYS = torch._C._TorchDispatchModeKey
# For generated code, with the module `forward_ad` filled in: the opposite of `in_forward_ad()`.
NO_FORWARD_AD = "{}._current_level < 0"


class UncompiledDispatchMode(TorchDispatchMode):
    """For a mode that never runs under torch.compile, and so need not import it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")


def is_composite(overload: Any, device_type: str) -> bool:
    """Whether it is made of other operators, which is what a mode sees outside inference mode."""
    name = overload.name()
    return bool(
        has_kernel_for_key(name, "CompositeImplicitAutograd")
        and not has_kernel_for_key(name, dispatch_key_of(device_type))
    )


def call_composite(overload: Any, args: Any, kwargs: Any) -> Any:
    """Its own kernel, where `decompose` may take another that is written for the compiler."""
    return overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def has_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(_MODE_KEYS.FAKE) is not None


def fx_mode() -> Any:
    """The mode in which make_fx or torch.export is recording, if any."""
    if has_modes_before_dispatch():
        return torch._ops._get_dispatch_mode_pre_dispatch(_MODE_KEYS.PROXY)
    return torch._C._get_dispatch_mode(_MODE_KEYS.PROXY) if dispatch_modes() else None


def jit_node_of(tensor: Tensor) -> Any:
    return _core._get_value_trace(tensor).node()


def is_functionalizing() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Functionalize for level in levels)


@contextlib.contextmanager
def without_jit_tracing() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    _core._set_tracing_state(None)
    try:
        yield
    finally:
        _core._set_tracing_state(state)


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    modes = [torch._C._pop_torch_function_stack() for _ in range(function_modes())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def has_global_hooks() -> bool:
    """Whether a hook is registered for every `nn.Module`."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


# The compiler. Unlike torch's public forms, these do not import it, which is slow.

never_compiled = torch._disable_dynamo  # type: ignore[attr-defined]
# In one call, it compares tensors' types, dtypes, devices, layouts, need of a gradient and
# dispatch keys, which show any tracer or autocast. None in a torch that lacks it, as is the next.
TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
# Inductor's allocator, which skips the dispatcher and takes a fifth of `torch.empty`'s time.
empty_strided_cpu = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
empty_strided_cuda = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def constant_result(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Autograd.

may_hook_saved_tensors: Callable[[], bool] = _core._autograd._saved_tensors_hooks_is_enabled
_saved_tensor_hooks: Any = getattr(_core._autograd, "_top_saved_tensors_default_hooks", None)
_CHECKPOINTING = "torch.utils.checkpoint"  # whose hooks make each tensor again as it was


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_autograd_function() -> bool:
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def wrap_recomputations(wrap: Callable[[Any], Any]) -> None:
    """Each of torch's checkpoints hands `wrap` the function that it will run again."""
    module: Any = importlib.import_module("torch.utils.checkpoint")
    stock_forward = module.CheckpointFunction.forward

    @functools.wraps(stock_forward)
    def forward(context: Any, *args: Any, **keywords: Any) -> Any:
        result = stock_forward(context, *args, **keywords)
        context.run_function = wrap(context.run_function)
        return result

    module.CheckpointFunction.forward = staticmethod(forward)
    if frame := getattr(
        module, "_CheckpointFrame", None
    ):  # else torch sees the mismatch, and raises
        stock_init = frame.__init__

        @functools.wraps(stock_init)
        def init(self: Any, *args: Any, **keywords: Any) -> None:
            stock_init(self, *args, **keywords)
            self.recompute_fn = wrap(self.recompute_fn)

        frame.__init__ = init


def is_torchs_checkpoint(context: Any) -> bool:
    return bool(context._forward_cls.__module__ == "torch.utils.checkpoint")


def may_be_recomputed() -> bool:
    """True in a checkpointed forward pass and in its recomputation. Needs torch 2.8."""
    return _saved_tensor_hooks(False) is not None or is_in_autograd_function() or is_in_backward()


def saved_tensors_may_move() -> bool:
    """Whether hooks get what is saved for backward, and may return it with other strides."""
    if _saved_tensor_hooks is not None:
        hooks = _saved_tensor_hooks(False)
        return hooks is not None and getattr(hooks[1], "__module__", "") != _CHECKPOINTING
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in use"):
            return False
    except RuntimeError:
        return True


# Attention.

stock_sdpa = torch._C._nn.scaled_dot_product_attention  # whoever has replaced the public name
flash_sdp_enabled = torch._C._get_flash_sdp_enabled
efficient_sdp_enabled = torch._C._get_mem_efficient_sdp_enabled
cudnn_sdp_enabled = torch._C._get_cudnn_sdp_enabled
math_sdp_enabled = torch._C._get_math_sdp_enabled
sdp_priority_order: Callable[[], list[int]] = getattr(_core, "_get_sdp_priority_order", list)

# Graphs.

# As `torch.cuda.current_device` and `current_stream`, which take a dozen calls in Python.
current_gpu: Any = getattr(_core, "_cuda_getDevice", None)
current_stream_of: Any = getattr(_core, "_cuda_getCurrentRawStream", None)
_SETTINGS = """
    _get_cublas_allow_fp16_reduced_precision_reduction _get_cublas_allow_fp16_accumulation
    _get_cublas_allow_bf16_reduced_precision_reduction _get_cudnn_enabled _get_cudnn_deterministic
    _get_deterministic_algorithms _get_flash_sdp_enabled _get_mem_efficient_sdp_enabled
    _get_cudnn_sdp_enabled _get_math_sdp_enabled
"""
_setting_getters = [getattr(_core, name) for name in _SETTINGS.split() if hasattr(_core, name)]
if _precision := getattr(_core, "_get_fp32_precision_getter", None):  # the older ones may raise
    _setting_getters += [functools.partial(_precision, "cuda", op) for op in ("matmul", "conv")]
else:
    _setting_getters += [_core._get_cublas_allow_tf32, _core._get_cudnn_allow_tf32]


def gpu_settings() -> tuple[Any, ...]:
    """Those by which torch chooses its kernels and their precision."""
    return (*map(operator.methodcaller("__call__"), _setting_getters),)


def stop_allocating_to_pool(device_index: int, pool: Any) -> None:
    """Up to torch 2.12, a capture that ends in an error leaves that undone."""
    for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
        with contextlib.suppress(AttributeError, RuntimeError):
            getattr(_core, name)(device_index, pool)


# This build of torch.

has_kernel_for_key = torch._C._dispatch_has_kernel_for_dispatch_key
dispatch_key_of = torch._C._dispatch_key_for_device


def c_library() -> ctypes.CDLL:
    """It has the symbols of torch's libraries, and except on Windows, of those that they link."""
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


def openmp_function(name: str) -> Any:
    """From the OpenMP library that torch's own code calls; None if it has no such function."""
    linked = getattr(c_library(), name, None)
    if sys.platform != "linux":  # there, each call is bound to the library that was linked
        return linked
    # As for torch's calls, a library that was preloaded comes before the one that torch links.
    return linked and getattr(ctypes.CDLL(None), name, linked)


def cpu_has_amx() -> bool:
    return bool(getattr(torch.cpu, "_is_amx_tile_supported", bool)())


def pybind11_abi() -> dict[str, str]:
    """Macros by name. Up to torch 2.8, a module shares pybind11's types only if these agree."""
    names = [f"PYBIND11_{part}" for part in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")]
    return {n: value for n in names if (value := getattr(_core, f"_{n}", None)) is not None}
