"""Runs llama.cpp's converter on many folders, in one process, with its own gguf package.

python llama_cpp_converter.py SOURCE FOLDER...
"""

import json
import sys
import traceback
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:1] = [str(source), str(source / "gguf-py")]

import gguf  # noqa: E402
from conversion import get_model_class  # noqa: E402


def convert(folder, name, kind, fused=False):
    config = json.loads((folder / "config.json").read_text())
    family = get_model_class(config["architectures"][0])
    family.no_mtp = "mtp_num_hidden_layers" not in config
    family.set_vocab = lambda self: None  # these models have no tokenizer
    options = {}
    if fused:
        joins = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[family.model_arch]
        options = dict(fuse_qkv=True, fuse_gate_up_exps=joins, split_max_tensors=9)
    family(folder, kind, folder / f"{name}.gguf", hparams=config, eager=True, **options).write()


for folder in folders:
    try:
        convert(folder, "f32", gguf.LlamaFileType.ALL_F32)
        convert(folder, "q8_0", gguf.LlamaFileType.MOSTLY_Q8_0)
        convert(folder, "fused", gguf.LlamaFileType.ALL_F32, fused=True)
    except Exception:  # which fails that model's test alone
        (folder / "error.txt").write_text(traceback.format_exc())
