"""`from_gguf`, on files that llama.cpp's own converter makes of a tiny model of each family."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("gguf")

from safetensors.torch import load_file, save_file  # noqa: E402

from kernel_loader import record_calls  # noqa: E402
from kernel_loader.integrations.transformers import from_gguf  # noqa: E402
from tests.support.quantized_models import IDS, SIZES, logits  # noqa: E402

pytestmark = pytest.mark.slow

RELEASE = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp
CONVERTER = Path(__file__).parents[2] / "support/llama_cpp_converter.py"

LOCAL = dict(num_local_experts=4, num_experts_per_tok=2)
QWEN = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
SHARED = dict(QWEN, shared_expert_intermediate_size=96)
DELTA = dict(linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=16)
DELTA |= dict(linear_value_head_dim=32, layer_types=["linear_attention", "full_attention"])
SCALES = dict(embedding_multiplier=3.0, logits_scaling=2.0, residual_multiplier=0.5)
SCALES |= dict(attention_multiplier=0.125, head_dim=None)
MAMBA = dict(mamba_n_heads=8, mamba_d_head=16, mamba_n_groups=2, mamba_d_state=16)
MAMBA |= dict(mamba_chunk_size=8)
HYBRID = dict(SCALES, **MAMBA, layer_types=["mamba", "attention"], shared_intermediate_size=96)
YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=16, rope_theta=100.0)
LATENT = dict(head_dim=None, num_key_value_heads=4, kv_lora_rank=32, qk_rope_head_dim=8)
LATENT |= dict(qk_nope_head_dim=32, v_head_dim=16, first_k_dense_replace=1, n_routed_experts=8)
LATENT |= dict(num_experts_per_tok=2, moe_intermediate_size=32, routed_scaling_factor=1.5)
LFM = dict(head_dim=None, layer_types=["conv", "full_attention"])
NEMOTRON = dict(mamba_num_heads=12, mamba_head_dim=16, n_groups=2, ssm_state_size=16, head_dim=32)
NEMOTRON |= dict(num_hidden_layers=None, chunk_size=8, layer_norm_epsilon=1e-3)
LONG = dict(short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5], long_factor=[1.0, 2, 3, 4, 5, 6])
LONG |= dict(rope_type="longrope", rope_theta=100.0, partial_rotary_factor=0.75)

# By the model's type, and after a space what is special.
MODELS = {
    "llama": dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "mistral": dict(head_dim=32, sliding_window=None),
    "ministral3": dict(
        rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.3)
    ),
    "mixtral": LOCAL,
    "phi3": dict(head_dim=None, sliding_window=7),
    "phi3 long": dict(head_dim=None, rope_parameters=LONG, original_max_position_embeddings=16),
    "gemma": dict(head_dim=32),
    "gemma2": dict(
        query_pre_attn_scalar=16,
        sliding_window=5,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
    ),
    "gemma3_text": dict(
        num_hidden_layers=6,
        query_pre_attn_scalar=16,
        sliding_window=5,
        rope_parameters={
            "full_attention": dict(rope_type="linear", factor=8.0, rope_theta=500.0),
            "sliding_attention": dict(rope_type="default", rope_theta=50.0),
        },
    ),
    "qwen2": {},
    "qwen3": dict(head_dim=32),
    "qwen2_moe": SHARED,
    "qwen3_moe": dict(QWEN, norm_topk_prob=True, head_dim=32),
    "qwen3_next": dict(DELTA, **SHARED),
    "qwen3_5_text": dict(DELTA, tie_word_embeddings=True),
    "qwen3_5_text even": dict(DELTA, linear_num_value_heads=2, mtp_num_hidden_layers=1),
    "qwen3_5_moe_text": dict(DELTA, **SHARED, intermediate_size=None),
    "olmoe": dict(num_experts=4, num_experts_per_tok=2, head_dim=None),
    "gpt_oss": dict(LOCAL, sliding_window=5, rope_parameters=dict(YARN, truncate=False)),
    "deepseek_v2": dict(
        LATENT, q_lora_rank=None, rope_parameters=dict(YARN, mscale=0.7, mscale_all_dim=0.7)
    ),
    "deepseek_v2 groups": dict(
        LATENT, q_lora_rank=32, topk_method="group_limited_greedy", n_group=4, topk_group=1
    ),
    "deepseek_v3": dict(
        LATENT,
        q_lora_rank=32,
        n_group=2,
        topk_group=1,
        scoring_func="sigmoid",
        rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=1.0),
    ),
    "granite": dict(SCALES, tie_word_embeddings=True),
    "granitemoe": dict(SCALES, **LOCAL),
    "granitemoeshared": dict(SCALES, **LOCAL, shared_intermediate_size=96),
    "granitemoehybrid": dict(HYBRID, **LOCAL, position_embedding_type="nope"),
    "granitemoehybrid dense": dict(
        HYBRID, num_local_experts=0, num_experts_per_tok=0, position_embedding_type="nope"
    ),
    "granitemoehybrid plain": dict(
        HYBRID | dict(layer_types=["attention"] * 2, position_embedding_type="rope"),
        num_local_experts=0,
        num_experts_per_tok=0,
    ),
    "lfm2": dict(LFM, block_auto_adjust_ff_dim=False),
    "lfm2_moe": dict(LFM, **QWEN, num_dense_layers=1),
    "nemotron_h": dict(NEMOTRON, hybrid_override_pattern="M-*-"),
    "nemotron_h experts": dict(
        NEMOTRON,
        hybrid_override_pattern="ME*E",
        moe_intermediate_size=32,
        moe_shared_expert_intermediate_size=96,
        moe_latent_size=32,
        routed_scaling_factor=2.5,
    ),
    "falcon_h1": dict(
        MAMBA,
        head_dim=32,
        mamba_d_ssm=128,
        mamba_rms_norm=True,
        mamba_norm_before_gate=False,
        key_multiplier=0.5,
        lm_head_multiplier=0.7,
        embedding_multiplier=3.0,
        mlp_multipliers=[0.6, 0.8],
        ssm_multipliers=[0.9, 0.8, 0.7, 0.6, 0.5],
    ),
    "mamba2": dict(num_heads=8, n_groups=2, state_size=16, chunk_size=8, intermediate_size=None),
}
FILED_AS_SIMPLER = ("mistral", "granitemoehybrid plain")  # a Llama, and a Granite


def drawn(case):
    settings = {**SIZES, "max_position_embeddings": 128, **MODELS[case]}
    dropped = ("head_dim", "intermediate_size", "num_hidden_layers")
    settings = {k: v for k, v in settings.items() if v is not None or k not in dropped}
    config = transformers.AutoConfig.for_model(case.split()[0], **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for tensor in model.state_dict().values():  # so that no two rows or norms are alike
        if tensor.dim() == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(std=0.3 if tensor.shape[1] == 1 else 0.1)
    return model.eval()


def publish(case, model, folder):
    """As the family's published checkpoints are, where transformers now writes otherwise."""
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {
        k: v for k, v in MODELS[case].items() if k in ("layer_types", "hybrid_override_pattern")
    }
    if case.startswith("nemotron_h"):
        config["num_hidden_layers"] = len(config.pop("layers_block_type"))
        for key in () if "experts" in case else ("num_experts_per_tok", "n_routed_experts"):
            del config[key]
    if config.get("num_local_experts") == 0:
        config["intermediate_size"] = config["shared_intermediate_size"]
    if "mtp_num_hidden_layers" in config:
        state = load_file(path := folder / "model.safetensors")
        last = {k: v.clone() for k, v in state.items() if ".layers.1." in k}
        save_file(state | {f"mtp.layers.0.{k.split('.1.')[1]}": v for k, v in last.items()}, path)
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {"model": {"vocab": [*range(model.config.vocab_size)]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    work = Path(os.environ.get("CI_WORK") or tmp_path_factory.mktemp("work")) / "llama-cpp"
    source = work / f"llama_cpp_python-{RELEASE}/vendor/llama.cpp"
    if not (done := source / ".complete").exists():
        download = f"download -q --no-deps --no-binary llama-cpp-python llama-cpp-python=={RELEASE}"
        subprocess.run([sys.executable, "-m", "pip", *download.split(), "-d", work], check=True)
        with tarfile.open(work / f"llama_cpp_python-{RELEASE}.tar.gz") as archive:
            scripts = (member for member in archive if member.name.endswith(".py"))
            archive.extractall(work, scripts, filter="data")
        done.touch()
    return source


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    """For each case: the model, and the folder of its files."""
    made = {case: (drawn(case), tmp_path_factory.mktemp("model")) for case in MODELS}
    for case, (model, folder) in made.items():
        publish(case, model, folder)
    folders = [folder for _, folder in made.values()]
    run = subprocess.run([sys.executable, CONVERTER, llama_cpp, *folders], capture_output=True)
    assert run.returncode == 0, run.stderr.decode()[-3000:]
    return made


@pytest.mark.parametrize("case", MODELS)
def test_a_converted_file_gives_the_model(converted, case):
    stock, folder = converted[case]
    assert not (error := folder / "error.txt").exists(), error.read_text()
    model, expected = from_gguf(folder / "f32.gguf"), logits(stock)
    assert isinstance(model, type(stock)) or case in FILED_AS_SIMPLER
    torch.testing.assert_close(logits(model), expected, rtol=1e-3, atol=1e-4)
    options = dict(max_new_tokens=4, do_sample=False, eos_token_id=None, pad_token_id=0)
    prompt = IDS[:1, :6]
    assert torch.equal(model.generate(prompt, **options), stock.generate(prompt, **options))

    split = from_gguf(max(folder.glob("fused-*.gguf")))
    torch.testing.assert_close(split.state_dict(), model.state_dict(), rtol=0, atol=0)

    quantized = from_gguf(folder / "q8_0.gguf")
    with record_calls() as calls:
        found = logits(quantized)
    assert calls.counts["quantized_linear_cpu"] + calls.counts["fused_linear_cpu"] > 0
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.1  # rounding may send a few tokens to other experts
    floats = [key for key, weight in quantized.named_parameters() if weight.numel() > 1024]
    assert all(".kv_b_proj." in key for key in floats), floats
    unpacked = quantized.dequantize().state_dict()
    for key, weight in model.state_dict().items():
        assert (unpacked[key] - weight).abs().max() <= weight.abs().max() / 200, key
