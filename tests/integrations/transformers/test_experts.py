"""Layers of experts on our dispatch, products and combine."""

import copy
import pickle

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.27")

from transformers.integrations import moe  # noqa: E402

from kernel_loader import record_calls  # noqa: E402
from kernel_loader._dispatch import ops  # noqa: E402
from kernel_loader.integrations.transformers import patch  # noqa: E402
from kernel_loader.integrations.transformers.parts import (  # noqa: E402
    experts_status,
    restore_experts,
    switch_experts,
)
from tests.support import architectures  # noqa: E402
from tests.support.dropins import assert_near  # noqa: E402
from tests.support.operators import Operators  # noqa: E402

ROUTING = {"moe_dispatch_cpu", "linear_cpu", "moe_combine_cpu"}
TOGETHER = {"moe_dispatch_cpu", "grouped_linear_cpu", "moe_combine_cpu"}
VARIANTS = {
    "silu": ("qwen3_moe", {}, {"silu_and_mul_cpu"}),
    "gelu": ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, {"gelu_and_mul_cpu"}),
    "another activation": ("qwen3_moe", {"hidden_act": "relu"}, set()),
    "transposed, bias, own gate": ("gpt_oss", {}, set()),
    "no gate, norm": ("ergo", {}, set()),
}


def layer_of(family="qwen3_moe", former="eager", **changes):
    sizes = {"num_experts": 4} if family == "qwen3_moe" else {}
    model = architectures.tiny(family, **sizes, **changes)
    model.set_experts_implementation(former)
    layer = next(module for module in model.modules() if experts_status(module))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def routed(tokens, dtype=torch.float32):
    """The last of the four experts is never hit."""
    weights, ids = torch.rand(tokens, 3).topk(2)
    return torch.randn(tokens, 32).to(dtype), ids, weights


def pair(layer):
    stock = copy.deepcopy(layer)
    switch_experts(layer)
    return layer, stock


@pytest.fixture(autouse=True)
def our_product(monkeypatch):
    """On some CPUs, torch's would serve the experts that have many rows."""
    monkeypatch.setenv("KERNEL_LOADER_PREFER", "linear_cpu,grouped_linear_cpu")
    ops.forget()
    yield
    ops.forget()


def with_gradients(layer, x, ids, weights):
    inputs = [x.clone().requires_grad_(), weights.clone().requires_grad_()]
    out = layer(inputs[0], ids, inputs[1])
    loss = out.flatten().double() @ torch.arange(out.numel()).double().sin()
    return [out, *torch.autograd.grad(loss, [*inputs, *layer.parameters()])]


def assert_handed_over(layer, stock, *args, **keywords):
    with record_calls() as calls:
        got = layer(*args, **keywords)
    assert "moe_combine_cpu" not in calls.counts
    torch.testing.assert_close(got, stock(*args, **keywords), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("variant", VARIANTS)
def test_values_and_gradients_are_those_of_eager(variant, tokens):
    family, changes, gate = VARIANTS[variant]
    (layer, stock), inputs = pair(layer_of(family, **changes)), routed(tokens)
    with record_calls() as calls:
        ours = with_gradients(layer, *inputs)
    assert set(calls.counts) == ROUTING | gate
    assert {f"{op}_cpu" for op in experts_status(layer).split(", ")} == ROUTING | TOGETHER | gate
    for got, want in zip(ours, with_gradients(stock, *inputs), strict=True):
        assert_near(got, want)
    with torch.inference_mode(), record_calls() as calls:
        assert_near(layer(*inputs), ours[0])
    assert set(calls.counts) == TOGETHER


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("kernel_loader.integrations.transformers.experts.switch._GPUS", ("cpu",))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gpu_keeps_its_grouped_products(variant, as_on_a_gpu, monkeypatch):
    family, changes, gate = VARIANTS[variant]
    (layer, stock), inputs = pair(layer_of(family, "auto", **changes)), routed(9)
    with record_calls() as calls:
        ours = with_gradients(layer, *inputs)
    assert set(calls.counts) == ROUTING - {"linear_cpu"} | gate
    assert {f"{op}_cpu" for op in experts_status(layer).split(", ")} == set(calls.counts)
    for got, want in zip(ours, with_gradients(stock, *inputs), strict=True):
        assert_near(got, want)
    monkeypatch.setattr(
        "kernel_loader.integrations.transformers.experts.switch.dispatch_modes", int
    )
    with Operators() as seen:
        layer(*inputs)
    assert "moe_combine" in seen.names and not seen.host_reads


def test_a_gpu_keeps_the_other_kinds_of_product(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(moe, "get_best_experts_implementation", lambda *_: "batched_mm")
    for former in ("auto", "batched_mm"):
        layer, stock = pair(layer_of(former=former))
        assert_handed_over(layer, stock, *routed(2))
    assert experts_status(layer).startswith("left alone")
    with record_calls() as calls:
        pair(layer_of(former="eager"))[0](*routed(2))
    assert set(calls.counts) >= ROUTING


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_no_worse_than_eager(dtype):
    (layer, stock), (x, ids, weights) = pair(layer_of().to(dtype)), routed(40, dtype)
    got, eager = layer(x, ids, weights), stock(x, ids, weights)
    exact = stock.double()(x.double(), ids, weights.double())
    assert got.dtype == dtype
    assert (got - exact).abs().mean() <= (eager - exact).abs().mean()


def test_only_experts_that_were_hit_are_multiplied_and_each_stack_gets_one_gradient():
    layer, _ = pair(layer_of())
    with record_calls() as calls:
        out = layer(*routed(1))
    assert calls.counts["linear_cpu"] == 4
    edges, seen, waiting = [], set(), [out.grad_fn]
    while waiting:
        edges += (inputs := [node for node, _ in waiting.pop().next_functions if node])
        waiting += set(inputs) - seen
        seen.update(inputs)
    assert sum(hasattr(node, "variable") for node in edges) == 2


@pytest.mark.parametrize("former", ["eager", "batched_mm", "auto"])
def test_calls_that_ours_would_not_treat_alike_go_to_the_former_code(former):
    (layer, stock), (x, ids, weights) = pair(layer_of(former=former)), routed(5)
    assert_handed_over(layer, stock, x, top_k_index=ids, top_k_weights=weights)
    assert_handed_over(layer, stock, x, ids, weights.double())
    with torch.autocast("cpu", torch.bfloat16):
        assert_handed_over(layer, stock, x, ids, weights)
    for each in (layer, stock):
        torch.nn.utils.parametrize.register_parametrization(each, "down_proj", torch.nn.Tanh())
    assert_handed_over(layer, stock, x, ids, weights)
    assert experts_status(layer) == "left alone: its weights are parametrized"


@pytest.mark.parametrize("former, is_parallel", [("eager", False), ("auto", True)])
def test_ids_that_name_no_expert(former, is_parallel):
    (layer, stock), (x, ids, weights) = pair(layer_of(former=former)), routed(5)
    layer._is_expert_parallel = stock._is_expert_parallel = is_parallel
    ids[2, 1], weights[2, 1] = 4, 0
    assert_handed_over(layer, stock, x, ids, weights)


def test_subclass_weights_are_left_alone():
    class Marked(torch.Tensor):
        pass

    layer, stock = pair(layer_of())
    for each in (layer, stock):
        each.down_proj = torch.nn.Parameter(each.down_proj.detach().as_subclass(Marked))
    assert_handed_over(layer, stock, *routed(5))
    assert experts_status(layer) == "left alone: its weights are not plain tensors"


def test_a_hook_on_the_activation_runs():
    (layer, stock), inputs = pair(layer_of()), routed(5)
    for each in (layer, stock):
        each.act_fn.register_forward_hook(lambda _, x, out: out + 1)
    assert_near(layer(*inputs), stock(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("former, whole", [("eager", False), ("batched_mm", True)])
def test_compiling_traces_the_former_code(former, whole):
    (layer, stock), inputs = pair(layer_of(former=former)), routed(5)
    torch.compiler.reset()
    assert_handed_over(torch.compile(layer, backend="eager", fullgraph=whole), stock, *inputs)


def test_an_implementation_that_the_user_chose_stays(monkeypatch):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "own", moe.batched_mm_experts_forward)
    layer, stock = pair(layer_of(former="own"))
    assert_handed_over(layer, stock, *routed(5))
    assert experts_status(layer) == 'left alone: its experts_implementation is "own"'


def test_a_switched_model_is_copied_saved_and_restored(tmp_path):
    model = architectures.tiny("qwen3_moe")
    former, want = model.get_experts_implementation(), architectures.forward(model)
    model.save_pretrained(tmp_path / "stock")
    switch_experts(model)
    switch_experts(model)
    model.save_pretrained(tmp_path / "ours")
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        with record_calls() as calls:
            assert_near(architectures.forward(each), want)
        assert calls.counts["moe_combine_cpu"] == 2
        restore_experts(each)
        restore_experts(each)
        assert each.get_experts_implementation() == former
        assert torch.equal(architectures.forward(each), want)


@pytest.mark.slow
def test_lora_on_the_experts_of_a_patched_model_trains_as_on_stock():
    peft = pytest.importorskip("peft")
    settings = dict(r=2, target_modules=[], init_lora_weights=False)
    settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    found = []
    for change in (patch, lambda model: model):
        model = change(architectures.tiny("mixtral"))
        torch.manual_seed(1)
        peft.get_peft_model(model, peft.LoraConfig(**settings))
        found.append(architectures.gradients(model))
    assert_near(*found, tolerance=1e-4)


def test_other_modules_are_no_experts():
    layer = torch.nn.Linear(2, 2)
    before = dict(vars(layer))
    switch_experts(layer)
    restore_experts(layer)
    assert experts_status(layer) is None
    assert vars(layer).keys() == before.keys()
