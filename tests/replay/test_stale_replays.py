"""Calls among changes to a model. Each result must be that of a twin that never replays."""

import copy
import os
import random
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kernel_loader import KernelLoader, _Extension, patch, quantize
from kernel_loader._replay.program import Program
from kernel_loader._replay.recorder import Recorder
from tests.support.replaying import CALLS_TO_LEARN, counting_replays, twins

transformers = pytest.importorskip("transformers")

from transformers.models.llama import modeling_llama  # noqa: E402

EXACT = {"rtol": 0, "atol": 0}
IDS = torch.tensor([[5, 9, 2], [7, 1, 30]])


def llama():
    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=2)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).eval()


def logits(model, seed=0, steps=2, **settings):
    """Of a whole pass, and of decoding steps."""
    ids = (IDS + seed) % 32
    lengths = dict(max_new_tokens=steps + 1, min_new_tokens=steps + 1, pad_token_id=0)
    torch.manual_seed(seed)
    found = model.generate(
        ids, **lengths, **settings, return_dict_in_generate=True, output_logits=True
    )
    with torch.no_grad():
        return model(ids, use_cache=False).logits, found.logits


def learned(*models):
    for seed in range(CALLS_TO_LEARN):
        assert_close(*(logits(model, seed) for model in models), **EXACT)


def hook(m):
    return m.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out * 2).remove


def pre_hook(m):
    return m.model.norm.register_forward_pre_hook(lambda _, given: given[0] + 1).remove


def assigned(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, old)


def with_adapter(m):
    from peft import LoraConfig
    from peft.tuners.lora import Linear

    attention, config = m.model.layers[0].self_attn, LoraConfig(r=2, init_lora_weights=False)
    torch.manual_seed(1)
    if isinstance(attention.q_proj, Linear):
        return attention.q_proj.enable_adapters(attention.q_proj.disable_adapters)
    wrapped = Linear(attention.q_proj, "own", config=config, r=2)
    return assigned(attention, "q_proj", wrapped.eval())


def with_dropout(m):
    m.model.layers[0].self_attn.attention_dropout = 0.5
    m.train()
    return m.eval


def equal_copy_then_edited(m):
    m.model.config = copy.deepcopy(m.model.config)
    return lambda: setattr(
        m.model.config, "num_hidden_layers", 3 - m.model.config.num_hidden_layers
    )


def norm(m):
    return m.model.layers[0].input_layernorm


def square(m):
    return m.model.layers[1].self_attn.o_proj


# Each changes a model, and may return a second change for later.
CHANGES = {
    "hook": hook,
    "pre_hook": pre_hook,
    "adapter": with_adapter,
    "dropout": with_dropout,
    "in_place": lambda m: norm(m).weight.data.mul_(1.1) is None,
    "new_data": lambda m: assigned(norm(m).weight, "data", norm(m).weight.data.flip(0) * 1.5),
    "new_parameter": lambda m: assigned(norm(m), "weight", nn.Parameter(norm(m).weight * 0.7)),
    "transposed": lambda m: assigned(square(m).weight, "data", square(m).weight.data.t()),
    "state": lambda m: m.load_state_dict({k: v.flip(0) for k, v in m.state_dict().items()}) is None,
    "dtype": lambda m: m.bfloat16().float,
    "buffer": lambda m: assigned(m.model.rotary_emb, "inv_freq", m.model.rotary_emb.inv_freq * 2),
    "number": lambda m: assigned(m.model.layers[0].self_attn, "scaling", 0.9),
    "eps": lambda m: assigned(norm(m), "variance_epsilon", 0.5),
    "config": lambda m: assigned(m.config, "num_hidden_layers", 1),
    "attention": lambda m: assigned(m.config, "_attn_implementation", "eager"),
    "equal_copy": equal_copy_then_edited,
    "layer": lambda m: assigned(m.model.layers[0].mlp, "act_fn", nn.Tanh()),
    "order": lambda m: assigned(m.model, "layers", m.model.layers[::-1]),
    "forward": lambda m: (
        vars(norm(m)).update(forward=torch.sin) or (lambda: vars(norm(m)).pop("forward", 0))
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_is_seen_at_the_next_call(name):
    if name == "adapter":
        pytest.importorskip("peft")
    models = twins(llama(), replay=True if name == "adapter" else None)
    learned(*models)
    with counting_replays() as ran:
        before = logits(models[0])
    assert len(ran) == 3
    later = [CHANGES[name](model) for model in models]
    if name == "equal_copy":
        learned(*models)
        later = [change() for change in later]
    assert_close(after := logits(models[0]), logits(models[1]), **EXACT)
    assert not torch.equal(after[0].float(), before[0])
    for change in filter(callable, later):
        change()
    assert_close(*map(logits, models), **EXACT)


def in_threads(models, seed):
    want, found = [logits(models[1], seed + i) for i in range(3)], {}
    work = [lambda i=i: found.update({i: logits(models[0], seed + i)}) for i in range(3)]
    threads = [threading.Thread(target=each) for each in work]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close([found[i] for i in range(3)], want, **EXACT)


def in_a_fork(models, seed):
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            assert_close(*(logits(model, seed) for model in models), **EXACT)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def interrupted(models, seed):
    """Ctrl-C, in whatever a recording or a program is doing."""
    left = [random.Random(seed).randrange(1, 40)]

    def stopping(function, cost):
        def run(*args):
            result, left[0] = function(*args), left[0] - cost
            if left[0] <= 0:
                raise KeyboardInterrupt
            return result

        return run

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Program, "run", stopping(Program.run, 20))
        patched.setattr(Recorder, "_append", stopping(Recorder._append, 1))
        try:
            logits(models[0], seed)
        except KeyboardInterrupt:
            assert torch.is_grad_enabled()


def within(context):
    def call(models, seed):
        with context():
            assert_close(*(logits(model, seed) for model in models), **EXACT)

    return call


def on_other_threads(models, seed):
    torch.set_num_threads(1 + seed % 3)


EVENTS = [
    *(in_threads, in_a_fork, interrupted, on_other_threads),
    within(lambda: torch.autocast("cpu", torch.bfloat16)),
    within(torch.inference_mode),
    within(lambda: nn.modules.module.register_module_forward_pre_hook(_doubled)),
]


def _doubled(layer, given):
    return given[0] * 2 if isinstance(layer, nn.Linear) else None


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_calls_and_changes(seed, monkeypatch):
    monkeypatch.setattr("kernel_loader._replay.replay._FIRST_PAUSE", 0)
    drawn, threads = random.Random(seed), torch.get_num_threads()
    models = twins(llama(), quantize if seed == 3 else patch, replay=True if seed % 2 else None)
    unfit = {"dropout", "adapter", "attention", *("transposed", "state") * (seed == 3)}
    changes, later = [change for name, change in CHANGES.items() if name not in unfit], []
    try:
        with counting_replays() as ran:
            for step in range(24):
                if (choice := drawn.random()) < 0.4:
                    drawn.choice(EVENTS)(models, step)
                elif later and choice < 0.8:
                    [change() for change in later.pop() if callable(change)]
                elif choice > 0.7:
                    later.append([*map(drawn.choice(changes), models)])
                assert_close(*(logits(model, step, 4) for model in models), **EXACT)
    finally:
        torch.set_num_threads(threads)
    assert len(ran) > 10


@pytest.mark.parametrize("event", EVENTS[:3], ids=lambda event: event.__name__)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_forks_and_interrupts_at_each_stage_of_learning(event):
    models = twins(llama())
    for seed in range(CALLS_TO_LEARN):
        event(models, seed)
        assert_close(*(logits(model, seed, 1) for model in models), **EXACT)
    learned(*models)
    with counting_replays() as ran:
        logits(models[0])
    assert len(ran) == 3


@pytest.mark.parametrize("through", ["streamer", "stopping_criteria", "logits_processor"])
def test_a_change_between_two_steps_of_generate_is_seen(through):
    class Meddler:
        def __init__(self, model):
            self.layer, self.calls = model.model.layers[0].self_attn, 0

        def put(self, tokens):
            self.calls += 1
            if self.calls == 3:  # after a replayed step
                self.layer.scaling = 0.9

        def end(self):
            pass

        def __call__(self, ids, scores):
            self.put(ids)
            return scores if through == "logits_processor" else torch.zeros(2, dtype=torch.bool)

    models = twins(llama())
    learned(*models)
    given = [Meddler(m) if through == "streamer" else [Meddler(m)] for m in models]
    found = [logits(m, 0, 4, **{through: each}) for m, each in zip(models, given, strict=True)]
    assert_close(*found, **EXACT)


def test_a_replaced_function_class_or_backend_is_seen(monkeypatch, registry):
    models, seen = twins(llama()), []

    def compared():
        assert_close(*map(logits, models), **EXACT)

    for owner, name, new in [
        (modeling_llama, "apply_rotary_pos_emb", lambda *given: seen.append(0) or given[:2]),
        (modeling_llama.LlamaMLP, "forward", lambda self, x: seen.append(0) or x),
    ]:
        learned(*models)
        with monkeypatch.context() as patched, counting_replays() as ran:
            patched.setattr(owner, name, new)
            compared(), learned(*models)
        assert seen and not ran  # its side effects are not lost either
        [patch(model, replay=setting) for model, setting in zip(models, (None, False), strict=True)]
    learned(*models)

    @KernelLoader.register_extension
    class Halving(_Extension):
        name, priority = "rotary_embedding_halving", 99

        def load(self):
            return lambda x, cos, sin: x / 2

    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "0")
    compared()
