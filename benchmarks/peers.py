"""Time flash_attention beside onnxruntime, OpenVINO and zentorch, where they are installed.

    pip install onnx onnxruntime deprecated
    pip install --no-deps openvino zentorch  # zentorch's version must start with torch's
    python benchmarks/peers.py

Each peer is given its best case: its own layout and a bound output, prepared untimed, the same
threads, and every form that it offers for a row. OpenVINO is held to the inputs' precision, since
by default it computes float32 in bfloat16.
"""

import argparse
import dataclasses
import importlib.metadata
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from kernel_loader._cli import _options
from kernel_loader._cli.measuring.measure import Result, document, measure
from kernel_loader._cli.measuring.rows import select_rows
from kernel_loader._cli.measuring.table import heading
from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader._dispatch.text import columns, duration, wrapped

Call = Callable[[], Tensor]
Peer = Callable[..., Call]

SPIN_SECONDS = 0.1  # how long a peer's idle threads may keep a core from the next contestant


def heads_first(x: Tensor) -> Tensor:
    return rearrange(x, "b s h d -> b h s d").contiguous()


def heads_merged(x: Tensor) -> Tensor:
    return rearrange(x, "b s h d -> b s (h d)").contiguous()


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def require(condition: bool, limit: str) -> None:
    if not condition:
        raise NotImplementedError(limit)


def plain(peer: Peer) -> Peer:
    """Peers align causality top-left, and to one query it means nothing."""

    def prepare(
        q: Tensor, k: Tensor, v: Tensor, causal: bool = False, attn_mask: Tensor | None = None
    ) -> Call:
        causal = causal and q.shape[1] > 1
        require(not causal or q.shape[1] == k.shape[1], "causal needs equal lengths")
        return peer(q, k, v, causal, attn_mask)

    return prepare


def folded(peer: Peer) -> Peer:
    """Decode with each group's heads as query rows, so that K and V are read once."""

    def prepare(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None) -> Call:
        require(q.shape[1] == 1 and q.shape[2] > k.shape[2], "folding is for grouped decode")
        call = peer(rearrange(q, "b 1 (h g) d -> b g h d", h=k.shape[2]), k, v, False, mask)
        return lambda: call().transpose(1, 2).reshape(q.shape)

    return prepare


def zentorch_sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None) -> Call:
    import zentorch  # noqa: F401  (registers the operator)

    q, k, v = map(heads_first, (q, k, v))
    bias = None if mask is None else additive(mask, q.dtype)
    sdpa = torch.ops.zentorch.zentorch_sdpa
    return lambda: sdpa(q, k, v, 0.0, causal, attn_mask=bias)[0].transpose(1, 2)


def onnx_node(
    kind: str, inputs: list[Tensor | None], outputs: list[Tensor], result: Tensor, **attributes: int
) -> Call:
    """A graph of one node that runs on torch's memory. `result` is a view of its first output."""
    import onnxruntime
    from onnx import TensorProto, helper

    require(result.dtype == torch.float32, "it has no bfloat16 attention on a CPU")
    onnxruntime.disable_telemetry_events()
    types = {torch.float32: TensorProto.FLOAT, torch.int32: TensorProto.INT32}
    given = {f"in{i}": tensor for i, tensor in enumerate(inputs) if tensor is not None}
    made = {f"out{i}": tensor for i, tensor in enumerate(outputs)}
    domain, _, operator = kind.rpartition(".")
    names = [f"in{i}" if f"in{i}" in given else "" for i in range(len(inputs))]
    node = helper.make_node(operator, names, list(made), domain=domain, **attributes)
    ends = (
        [helper.make_tensor_value_info(name, types[t.dtype], t.shape) for name, t in side.items()]
        for side in (given, made)
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], operator, *ends)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 4
    runner = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    binding = runner.io_binding()
    for bind, side in ((binding.bind_input, given), (binding.bind_output, made)):
        for name, tensor in side.items():
            bind(name, "cpu", 0, types[tensor.dtype], tuple(tensor.shape), tensor.data_ptr())

    def call(bound: object = (given, made)) -> Tensor:  # the binding holds only addresses
        runner.run_with_iobinding(binding)
        return result

    return call


def onnx_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None) -> Call:
    inputs: list[Tensor | None] = [*map(heads_first, (q, k, v))]
    if mask is not None:
        inputs.append(additive(mask, q.dtype).expand(-1, -1, q.shape[1], -1).contiguous())
    out = torch.empty_like(heads_first(q))
    return onnx_node("Attention", inputs, [out], out.transpose(1, 2), is_causal=int(causal))


def onnx_multi_head(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None) -> Call:
    require(q.shape[2] == k.shape[2], "it has no grouped heads")
    lay_out = heads_merged if q.shape[1] == k.shape[1] else heads_first
    inputs: list[Tensor | None] = [heads_merged(q), lay_out(k), lay_out(v)]
    if mask is not None:
        inputs += [None, rearrange(mask, "b 1 1 k -> b k").int()]
    out, facts = q.new_empty(q.shape), {"num_heads": q.shape[2], "unidirectional": int(causal)}
    return onnx_node("com.microsoft.MultiHeadAttention", inputs, [out.flatten(2)], out, **facts)


def onnx_group_query(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None) -> Call:
    """The operator for generation: the new tokens join a cache that it updates in place."""
    (batch, new, heads, _), total = q.shape, k.shape[1]
    require(mask is None and (causal or new == 1), "it is causal, and takes no mask")
    caches = [heads_first(x).clone() for x in (k, v)]
    lengths = [torch.full((batch,), total - 1).int(), torch.tensor([total]).int()]
    inputs = [*(heads_merged(x[:, -new:]) for x in (q, k, v)), *caches, *lengths]
    out, facts = q.new_empty(q.shape), {"num_heads": heads, "kv_num_heads": k.shape[2]}
    outputs = [out.flatten(2), *caches]
    return onnx_node("com.microsoft.GroupQueryAttention", [*inputs], outputs, out, **facts)


def openvino_type(dtype: torch.dtype) -> Any:
    import openvino

    return {torch.float32: openvino.Type.f32, torch.bfloat16: openvino.Type.bf16}[dtype]


def openvino_request(model: Any, dtype: torch.dtype, inputs: list[Tensor], out: Tensor) -> Any:
    """Compiled at one precision, and bound to torch's memory."""
    import openvino

    def shared(tensor: Tensor) -> Any:
        kind = openvino_type(tensor.dtype) if tensor.is_floating_point() else openvino.Type.i32
        memory = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
        return openvino.Tensor(memory.numpy(), openvino.Shape(list(tensor.shape)), kind)

    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": openvino_type(dtype),
        "KV_CACHE_PRECISION": openvino_type(dtype),
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    for position, tensor in enumerate(inputs):
        request.set_input_tensor(position, shared(tensor))
    request.set_output_tensor(0, shared(out))
    return request


def openvino_sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None) -> Call:
    import openvino
    from openvino import opset13 as ops

    group = q.shape[2] // k.shape[2]
    require(group == 1 or q.shape[1] > 1, "it has no grouped heads")
    inputs = [heads_first(q), *(heads_first(x.repeat_interleave(group, 2)) for x in (k, v))]
    inputs += [] if mask is None else [additive(mask, q.dtype)]
    parameters = [ops.parameter(list(x.shape), openvino_type(q.dtype)) for x in inputs]
    model = openvino.Model(
        [ops.scaled_dot_product_attention(*parameters, causal=causal)], parameters
    )
    out = torch.empty_like(inputs[0])
    request, result = openvino_request(model, q.dtype, inputs, out), out.transpose(1, 2)

    def call(bound: object = inputs) -> Tensor:
        request.infer(share_outputs=True)
        return result

    return call


class OpenVinoCached:
    """Decode through a stateful graph, whose cache OpenVINO fuses with attention."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None) -> None:
        require(q.shape[1] == 1 and mask is None, "it is for unmasked decode")
        self._past = {"k": heads_first(k[:, :-1]).float(), "v": heads_first(v[:, :-1]).float()}
        self._inputs = [heads_first(x[:, -1:]).float() for x in (q, k, v)]
        self._inputs.append(torch.arange(len(q), dtype=torch.int32))  # each beam continues itself
        self._out = torch.empty_like(self._inputs[0])
        model = self._model(len(q), q.shape[2], k.shape[2], q.shape[3])
        self._request = openvino_request(model, q.dtype, self._inputs, self._out)
        self._refill()

    def __call__(self) -> Tensor:
        self._request.infer(share_outputs=True)
        return self._out.transpose(1, 2)

    def rewind(self) -> None:
        """Each call adds a token. The first after a refill also allocates."""
        self._refill()
        self()

    def _refill(self) -> None:
        import openvino

        for cache in self._request.query_state():
            cache.state = openvino.Tensor(self._past[cache.name].numpy())

    @staticmethod
    def _model(batch: int, heads: int, kv_heads: int, dim: int) -> Any:
        """The pattern in which language models are exported, and which the fusion looks for."""
        import numpy
        import openvino
        from openvino import opset13 as ops
        from openvino.op.util import Variable, VariableInfo

        f32 = openvino.Type.f32
        q, k, v = (ops.parameter([-1, h, -1, dim], f32) for h in (heads, kv_heads, kv_heads))
        beams, writes = ops.parameter([-1], openvino.Type.i32), []

        def with_past(name: str, token: Any) -> Any:
            info = VariableInfo()
            info.variable_id, info.data_type, info.data_shape = name, f32, token.partial_shape
            variable = Variable(info)
            nothing = ops.constant(numpy.empty((batch, kv_heads, 0, dim), "float32"))
            past = ops.gather(ops.read_value(nothing, variable), beams, numpy.int32(0))
            tokens = ops.concat([past, token], axis=2)
            writes.append(ops.assign(tokens, variable))
            group = numpy.ones((1, 1, heads // kv_heads, 1, 1), "float32")
            repeated = ops.multiply(ops.unsqueeze(tokens, numpy.int32(2)), group)
            return ops.reshape(repeated, numpy.array([0, heads, -1, dim]), special_zero=True)

        out = ops.scaled_dot_product_attention(q, with_past("k", k), with_past("v", v))
        return openvino.Model([ops.result(out)], writes, [q, k, v, beams])


# By distribution, then by form.
PEERS: dict[str, dict[str, Peer]] = {
    "onnxruntime": {
        "Attention": onnx_attention,
        "MultiHeadAttention": onnx_multi_head,
        "MultiHeadAttention, folded": folded(onnx_multi_head),
        "GroupQueryAttention": onnx_group_query,
    },
    "openvino": {"SDPA": openvino_sdpa, "folded": folded(openvino_sdpa), "cached": OpenVinoCached},
    "zentorch": {"SDPA": zentorch_sdpa, "folded": folded(zentorch_sdpa)},
}


def installed_peers() -> dict[str, str]:
    present = {package.name.lower(): package for package in importlib.metadata.distributions()}
    return {name: present[name].version for name in PEERS if name in present}


def with_best(result: Result) -> Result:
    rivals = result["rivals"]
    best = min(rivals, key=lambda name: rivals[name]["seconds"], default=None)
    return result | {"best_peer": best, "speedup_over_best": best and rivals[best]["speedup"]}


def table(results: list[Result], packages: list[str]) -> list[str]:
    lines = [["row", "ours", *packages, "speedup", "best peer"]]
    for result in results:
        times = [
            min(
                (t["seconds"] for n, t in result["rivals"].items() if n.startswith(p)), default=None
            )
            for p in packages
        ]
        speedup = f"{result['speedup_over_best']:.2f}x" if result["best_peer"] else "-"
        times.insert(0, result["seconds"])
        lines.append([result["row"], *map(duration, times), speedup, result["best_peer"] or "-"])
    return columns(lines)


def summary(results: list[Result]) -> str:
    speedups = [result["speedup_over_best"] for result in results if result["best_peer"]]
    if not speedups:
        return "no peer ran"
    ahead, mean = sum(speedup > 1 for speedup in speedups), statistics.geometric_mean(speedups)
    return f"ahead on {ahead} of {len(speedups)} rows; geometric mean {mean:.2f}x"


def faults(results: list[Result]) -> list[str]:
    """What kept a form out of a row, other than a limit that is known."""
    notes = {
        f"{name} on {result['row']}, {result['dtype']}: {problem}": None
        for result in results
        for name, problem in (result["skipped"] | result["mismatches"]).items()
        if not problem.startswith("NotImplementedError")
    }
    return [line for note in notes for line in wrapped("not timed: ", note, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--row", action="append", help="only rows whose name contains this")
    parser.add_argument("--dtype", action="append", choices=("float32", "bfloat16"))
    _options.add_timing(parser, seconds=2.0)
    _options.add_json(parser)
    args = parser.parse_args()
    _options.apply_threads(args)
    if not (packages := installed_peers()):
        parser.exit(1, f"none of {', '.join(PEERS)} is installed; this file's head says how\n")
    rivals = {f"{p} {form}": plain(peer) for p in packages for form, peer in PEERS[p].items()}
    stopwatch = Stopwatch(args.seconds, pause=SPIN_SECONDS if torch.get_num_threads() > 1 else 0)
    dtypes = args.dtype or ["float32", "bfloat16"]

    results = []
    for row in select_rows(["flash_attention"], ["forward", "decode"], args.row, dtypes):
        _options.progress(str(row))
        benchmark = dataclasses.replace(row.benchmark, rivals=rivals, variants={})
        results.append(with_best(measure(row._replace(benchmark=benchmark), stopwatch)))
    _options.progress("")
    found = document(results, stopwatch) | {"peers": packages}
    if args.json:
        _options.print_json(found)
        return
    print(heading(found), ", ".join(map(" ".join, packages.items())), sep="\n")
    for key, group in itertools.groupby(
        results, lambda r: (r["group"], r["dtype"], r["served_by"])
    ):
        rows = list(group)
        print("\n{}, {}: served by {}".format(*key), *table(rows, list(packages)), sep="\n")
        print(summary(rows))
    print(f"\nin all: {summary(results)}", *faults(results), sep="\n")


if __name__ == "__main__":
    main()
