"""`kernel-loader try`, on tiny models in folders."""

import json
import re

import pytest

transformers = pytest.importorskip("transformers")

SIZES = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)


@pytest.fixture(autouse=True)
def _offline_and_as_verbose_as_before(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    verbosity = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(verbosity)


def saved(folder, kind, **sizes):
    kind = getattr(transformers, kind)
    kind(kind.config_class(**sizes)).save_pretrained(folder)
    return str(folder)


def row(out, title):
    line = next(line for line in out.splitlines() if line.startswith(title))
    return [float(number) for number in re.findall(r"([\d.]+)%", line)] or line


def test_a_language_model(cli, tmp_path):
    folder = saved(tmp_path, "LlamaForCausalLM", vocab_size=64, **SIZES)
    status, out, _ = cli("try", folder, "--seconds", "0", "--device", "cpu")
    assert status == 0 and re.search(r"stock +patch +quantize q8_0", out)
    assert row(out, "writing 32 tokens").count("x)") == row(out, "reading 128").count("x)") == 2
    patched, quantized = row(out, "same top token")
    assert patched == 100 and quantized > 80
    assert "a pass of LlamaForCausalLM" in out


@pytest.mark.parametrize(
    ("kind", "sizes", "title"),
    [
        ("BertModel", {"vocab_size": 64}, "8 x 128 tokens"),
        ("ViTForImageClassification", {"image_size": 32}, "8 images"),
    ],
)
def test_an_encoder(cli, tmp_path, kind, sizes, title):
    folder = saved(tmp_path, kind, **sizes, **SIZES)
    status, out, _ = cli("try", folder, "--seconds", "0", "--device", "cpu", "--format", "q4_0")
    patched, quantized = row(out, "output differs by")
    assert status == 0 and patched == 0 < quantized and row(out, title).count("x)") == 2


def test_remote_code_never_runs(cli, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, _, err = cli("try", str(tmp_path))
    assert status == 1 and "needs its own code" in err and not (tmp_path / "ran").exists()


def test_what_cannot_be_tried_gets_one_line(cli, tmp_path):
    both = dict(text_config=SIZES | {"vocab_size": 64}, vision_config=SIZES | {"image_size": 32})
    for words, reason in [
        (["nobody/nothing"], "nobody/nothing is no folder or GGUF file"),
        ([str(tmp_path)], "cannot be loaded"),
        ([saved(tmp_path / "clip", "CLIPModel", **both)], "a task that try has no input for"),
        (["nobody/nothing", "--format", "q9"], "format is 'q9'"),
    ]:
        status, out, err = cli("try", *words)
        assert (status, out) == (1, "") and reason in err.splitlines()[-1]
        assert "Traceback" not in err
