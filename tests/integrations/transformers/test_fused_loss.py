"""A fused loss is the stock model's, with its gradients, and no logits are held."""

import copy
import inspect
import io
import subprocess
import sys
import threading
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kernel_loader
from kernel_loader.extensions.ops.losses import formulas

transformers = pytest.importorskip("transformers")

from kernel_loader.integrations.transformers import patch  # noqa: E402
from kernel_loader.integrations.transformers.loss.head import deferring  # noqa: E402
from kernel_loader.integrations.transformers.parts import (  # noqa: E402
    fuse_loss,
    loss_status,
    unfuse_loss,
)
from tests.support.architectures import VOCABULARY, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:kernel-loader. the loss of")
IDS = torch.randint(3, VOCABULARY, (2, 14), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(IDS % 5 == 0, -100)
FUSED = "fused with the head"


def fused(model):
    fuse_loss(patch(model))
    return model


def pair(model_type="llama", prepare=lambda model: model, **changes):
    return prepare(tiny(model_type, **changes)), fused(prepare(tiny(model_type, **changes)))


def step(model, ids=IDS, labels=LABELS, **options):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(input_ids=ids, labels=labels, **options)
    output[0].backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(stock, ours, tolerance=2e-5, **options):
    want, want_grads = step(stock, **options)
    with kernel_loader.record_calls() as calls:
        got, grads = step(ours, **options)
    assert_close(got[0], want[0], rtol=tolerance, atol=0)
    assert want_grads and grads.keys() == want_grads.keys()
    largest = max(grad.norm() for grad in want_grads.values())
    for name, grad in want_grads.items():  # some are zero but for rounding
        assert (grads[name] - grad).norm() <= tolerance * (grad.norm() + largest / 100), name
    return got, calls.counts


def assert_fused(stock, ours, op="linear_cross_entropy_cpu", **options):
    output, counts = assert_same_step(stock, ours, **options)
    assert output.logits is None and "logits" not in output and counts[op]
    assert loss_status(ours) == FUSED


def assert_stock_path(stock, ours, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            output, _ = assert_same_step(stock, ours)
    assert type(output.logits) is torch.Tensor
    assert_close(output.logits, step(stock)[0].logits, rtol=1e-4, atol=1e-4)
    (message,) = [str(w.message) for w in caught if "not fused" in str(w.message)]
    assert reason in message and reason in loss_status(ours)


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).train()


def quantized_head(model):
    model.lm_head = kernel_loader.nn.QuantizedLinear.from_linear(model.lm_head)
    return model


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 3.0}),
        ("llama", {"logit_scale": 0.3, "final_logit_softcapping": 1.5}),  # which Llama never reads
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("bart", {}),
    ],
)
def test_families(model_type, changes):
    assert_fused(*pair(model_type, **changes))


def test_a_head_with_a_bias():
    def prepare(model):
        torch.nn.init.normal_(model.lm_head.bias)
        return model

    assert_fused(*pair("phi", prepare))


def test_a_frozen_head():
    stock, ours = pair()
    for model in (stock, ours):
        model.lm_head.requires_grad_(False)
    assert_fused(stock, ours)


@pytest.mark.parametrize(
    "options",
    [
        {"shift_labels": LABELS.flip(1)},
        {"labels": IDS, "ignore_index": int(IDS[0, 3])},
        {"num_items_in_batch": torch.tensor(50)},
        {"logits_to_keep": 4, "labels": LABELS[:, -4:]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_keywords_of_the_loss(options):
    assert_fused(*pair(), **options)


def test_a_tuple_keeps_its_places():
    stock, ours = pair()
    output, _ = assert_same_step(stock, ours, return_dict=False)
    assert output[1] is None and len(output) == len(step(stock, return_dict=False)[0])


def test_labels_by_place():
    model = fused(tiny("llama"))
    place = [*inspect.signature(model.forward).parameters].index("labels")
    assert model(IDS, *[None] * (place - 1), LABELS).logits is None


def test_other_calls_get_their_logits():
    stock, ours = patch(tiny("gemma2")), fused(tiny("gemma2"))
    want = stock(IDS).logits
    assert_close(ours(IDS).logits, want)
    with torch.no_grad():
        assert_close(ours(IDS, labels=LABELS).logits, want)
    assert_close(ours.generate(IDS, max_new_tokens=3), stock.generate(IDS, max_new_tokens=3))
    assert_close(ours.requires_grad_(False)(IDS, labels=LABELS).logits, want)
    assert stock(IDS, labels=LABELS).logits is not None and loss_status(stock) is None


@pytest.mark.parametrize("head", ["plain", "lora"])
def test_autocast(head):
    adapt = (lambda m: with_lora(m, target_modules=["lm_head"])) if head == "lora" else lambda m: m
    stock, ours = patch(adapt(tiny("granite"))), fused(adapt(tiny("granite")))
    for model in (stock, ours):
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    output, _ = assert_same_step(stock, ours, tolerance=2**-5)
    assert output.logits is None


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2**-5), (torch.float64, 2e-5)])
def test_other_dtypes(dtype, tolerance):
    stock, ours = pair("gemma2", lambda model: model.to(dtype))
    output, _ = assert_same_step(patch(stock), ours, tolerance)
    assert output.logits is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock, ours = pair()
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_fused(stock, ours)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("settings", "op"),
    [
        ({"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.3}, "cross_entropy_cpu"),
        ({"target_modules": ["lm_head"]}, "cross_entropy_cpu"),
        ({"modules_to_save": ["lm_head"]}, "linear_cross_entropy_cpu"),
    ],
)
def test_peft(settings, op, patch_first):
    def build():
        return tiny("gemma2", final_logit_softcapping=1.5, tie_word_embeddings=False)

    ours = with_lora(fused(build()) if patch_first else build(), **settings)
    assert_fused(with_lora(build(), **settings), ours if patch_first else fused(ours), op)


def test_a_quantized_head():
    stock, ours = patch(quantized_head(tiny("llama"))), fused(quantized_head(tiny("llama")))
    assert_fused(stock, ours, "quantized_linear_cpu")


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize(
    ("head", "op"),
    [
        ("plain", "linear_cross_entropy_cpu"),
        pytest.param("plain", "linear_cross_entropy_reference", marks=pytest.mark.slow),
        pytest.param("lora", "cross_entropy_cpu", marks=pytest.mark.slow),
        pytest.param("quantized", "quantized_linear_cpu", marks=pytest.mark.slow),
    ],
)
def test_no_tensor_of_tokens_by_vocabulary(head, op, monkeypatch):
    monkeypatch.setattr(formulas, "_CPU_CHUNK_LOGITS", 1)  # 128 tokens at a time
    monkeypatch.setenv("KERNEL_LOADER_PREFER", op)
    heads = {
        "lora": lambda m: with_lora(m, target_modules=["lm_head"]),
        "quantized": quantized_head,
    }
    prepare = heads.get(head, lambda model: model)
    stock, ours = pair("gemma2", prepare, vocab_size=2000, tie_word_embeddings=False)
    ids = torch.randint(2000, (20, 32))
    assert_fused(patch(stock), ours, op, ids=ids, labels=ids)

    def largest(model):  # the profiler sees into the op, which the mode does not
        with torch.profiler.profile(profile_memory=True) as profile, Largest() as mode:
            step(model, ids, ids)
        return max(mode.elements, *(e.self_cpu_memory_usage // 4 for e in profile.events()))

    assert largest(ours) <= 128 * 2000 and largest(stock) >= ids.numel() * 2000


def changed_under_a_later_step(logits):
    doubled = logits * 2
    logits.add_(1)[..., 0] = 5
    return doubled + logits


@pytest.mark.parametrize(
    ("steps", "is_known"),
    [
        (lambda x: -3 * torch.tanh(x / 2) / 0.7, True),
        (lambda x: F.tanh(x * -2).float().contiguous(), True),
        (lambda x: (x + x * 0.5).to(x.device, torch.float64), True),
        (lambda x: x[..., :-1, :][:, 1:][:1], True),
        (lambda x: x[IDS % 2 == 0], True),
        (lambda x: x[..., :-1], False),
        (lambda x: x[:, :, 1:], False),
        (lambda x: x.view(2, 7, -1), False),
        (lambda x: x.tanh().tanh(), False),
        (lambda x: x.tanh() + x, False),
        (lambda x: x + x[:1], False),
        (lambda x: torch.add(x, x, alpha=2), False),
        (lambda x: x * torch.arange(9), False),
        (lambda x: 1 / (x * x + 1), False),
        (lambda x: x + x.detach(), False),
        (changed_under_a_later_step, False),
    ],
)
def test_steps_on_a_stand_in(steps, is_known):
    head, hidden = torch.nn.Linear(5, 9), torch.randn(2, 14, 5, requires_grad=True)

    def results():
        logits = steps(head(hidden))
        rows = logits.reshape(-1, logits.size(-1))
        loss = F.cross_entropy(rows, torch.arange(rows.shape[0]) % 8, label_smoothing=0.1)
        return loss, torch.autograd.grad(loss, (hidden, head.weight, head.bias))

    with deferring([head]) as deferral:
        got = results()
    assert deferral.is_fused == is_known
    assert_close(got, results(), rtol=1e-5, atol=1e-6)


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits.square())
    return model


def custom_loss(model):
    model.loss_function = lambda logits, labels, **_: logits.square().mean()
    return model


def parametrized(model):
    torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    return model


def replaced_forward(model):
    model.lm_head.forward = lambda x: 2 * F.linear(x, model.lm_head.weight)
    return model


def subclassed(model):
    class Penalized(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.loss = output.loss + output.logits.square().mean()
            return output

    model.__class__ = Penalized
    return model


def dora(model):
    return with_lora(model, target_modules=["lm_head"], use_dora=True)


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (hooked, "has a hook"),
        (custom_loss, "custom `loss_function`"),
        (parametrized, "ParametrizedLinear"),
        (replaced_forward, "is replaced"),
        (subclassed, "not one of transformers' own"),
        (dora, "on its logits"),
    ],
)
def test_what_cannot_be_fused_is_stock_and_says_so(prepare, reason):
    assert_stock_path(*pair("llama", prepare), reason)


def test_a_step_after_the_loss_gets_the_real_logits():
    changes = {"z_loss_coefficient": 0.1, "mamba_d_head": 16}
    assert_stock_path(*pair("bamba", **changes), "`logsumexp`")


def test_a_module_that_is_no_model_says_so():
    layer = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="not a transformers model"):
        fuse_loss(layer)
    assert "not a transformers model" in loss_status(layer)


def test_a_failed_call_leaves_the_head_alone():
    stock, ours = pair()
    with pytest.raises(ValueError, match="batch_size"):
        ours(IDS, labels=LABELS[:, 1:])
    assert "forward" not in vars(ours.lm_head)
    assert_fused(stock, ours)


def test_another_thread_gets_logits_during_a_training_call():
    model, found = fused(tiny("llama")), []

    def meanwhile(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: found.append(model(IDS).logits))
        thread.start()
        thread.join()

    hook = model.model.register_forward_hook(meanwhile)
    assert model(IDS, labels=LABELS).logits is None
    assert type(found[0]) is torch.Tensor


def test_copies_stay_fused_and_unfusing_restores_the_class():
    stock, ours = pair()
    fuse_loss(ours)
    torch.save(ours, file := io.BytesIO())
    for other in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_fused(stock, other)
    for _ in range(2):
        unfuse_loss(ours)
    assert loss_status(ours) is None and type(patch(ours, replay=False)) is type(stock)
    assert assert_same_step(stock, ours)[0].logits is not None


def test_outputs_and_checkpoints_are_stock(tmp_path):
    stock, ours = pair()
    got, want = (step(model, output_hidden_states=True)[0] for model in (ours, stock))
    assert_close(got.hidden_states, want.hidden_states, rtol=1e-4, atol=1e-4)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(stock) and loaded.config.architectures == ["LlamaForCausalLM"]
    assert_close(loaded.state_dict(), stock.state_dict())


@pytest.mark.slow
def test_a_pickle_opens_fused_in_a_new_process(tmp_path):
    torch.save((fused(tiny("llama")), IDS), tmp_path / "model.pt")
    program = (
        "import sys, torch; model, ids = torch.load(sys.argv[1], weights_only=False); "
        "assert model(ids, labels=ids).logits is None"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)


@pytest.mark.slow
def test_compiling_the_whole_model_is_stock_and_the_decoder_alone_is_fused():
    stock, ours = pair()
    with pytest.warns(UserWarning, match="compiled"):
        output = torch.compile(ours, backend="eager", fullgraph=True)(IDS, labels=LABELS)
    assert_close(output.loss, stock(IDS, labels=LABELS).loss)
    ours.model.compile(backend="eager")
    assert_fused(stock, ours)


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_accumulates_gradients_as_stock(bf16, tmp_path):
    pytest.importorskip("accelerate")
    rows = torch.randint(3, VOCABULARY, (8, 14))
    labels = rows.masked_fill(torch.arange(14) < torch.arange(8)[:, None], -100)  # unequal counts
    data = [{"input_ids": x, "labels": y} for x, y in zip(rows, labels, strict=True)]
    settings = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=2)
    settings.update(optim="sgd", learning_rate=0.1, use_cpu=True, bf16=bf16, save_strategy="no")

    def trained(model):
        before = torch.nn.utils.parameters_to_vector(model.parameters())
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], **settings)
        loss = transformers.Trainer(model, arguments, train_dataset=data).train().training_loss
        return loss, torch.nn.utils.parameters_to_vector(model.parameters()) - before

    stock, ours = pair()
    want, want_change = trained(patch(stock))
    with kernel_loader.record_calls() as calls:
        got, change = trained(ours)
    tolerance = 2**-5 if bf16 else 1e-4
    assert calls.counts["linear_cross_entropy_cpu"] == 4
    assert got == pytest.approx(want, rel=tolerance)
    assert (change - want_change).norm() <= tolerance * want_change.norm()


def test_a_loss_method_of_trl_gets_the_logits(registry, monkeypatch):
    def compute_loss(model):
        return model(IDS, labels=LABELS)

    monkeypatch.setitem(sys.modules, "trl", types.ModuleType("trl"))
    scope = {"__name__": "trl.trainer.sft_trainer", "IDS": IDS, "LABELS": LABELS}
    stock, ours = pair()
    with pytest.warns(UserWarning, match="trl's trainer reads the logits"):
        output = types.FunctionType(compute_loss.__code__, scope)(ours)
    assert_close(output.logits, compute_loss(stock).logits)
    assert compute_loss(ours).logits is None


@pytest.mark.slow
@pytest.mark.parametrize("loss_type", ["nll", "chunked_nll"])
def test_trls_sft_trainer_trains_as_stock(loss_type, tmp_path):
    trl = pytest.importorskip("trl")
    import datasets
    import pyarrow
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<end>": 2}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    rows = datasets.Dataset(pyarrow.table({"input_ids": IDS.tolist()}), fingerprint="rows")
    settings = dict(max_steps=2, use_cpu=True, bf16=False, report_to="none", save_strategy="no")

    def trained(model):
        arguments = trl.SFTConfig(tmp_path, loss_type=loss_type, **settings)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        return trainer.train().training_loss, trainer.state.log_history[-1]["entropy"]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*trl's trainer reads the logits")
        want, got = map(trained, pair())
    assert got == pytest.approx(want, rel=1e-4)
