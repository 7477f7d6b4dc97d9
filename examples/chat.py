"""Chat with SmolLM2-135M-Instruct, quantized. Downloads the model.

python examples/chat.py                       # quantize it in memory
python examples/chat.py --gguf smollm2.gguf   # load that file, after writing it if there is none
python examples/chat.py --gguf FILE --tokenizer NAME   # any model's file, and its original's name
python examples/chat.py --say "Hello!"        # answer and exit
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from kernel_loader import QuantizedWeight
from kernel_loader.integrations.transformers import from_gguf, quantize

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_gguf(model, path: Path) -> None:
    """A quantized Llama's weights and sizes. Other programs also need its tokenizer there."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_pad_token_id(config.pad_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, _ in model.named_parameters():  # a tied head is not listed, nor stored
        name = names.get_name(key, try_suffixes=[".weight"])
        weight = model.get_submodule(key.removesuffix(".weight")).weight
        if not isinstance(weight, QuantizedWeight):
            writer.add_tensor(name, weight.detach().numpy())
            continue
        rows, kind = weight.to_gguf(), gguf.GGMLQuantizationType[weight.format.upper()]
        if ".attn_q." in name or ".attn_k." in name:  # GGUF interleaves the halves of each head
            rows = rows.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(name, rows.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(format: str, path: Path | None):
    if path is None or not path.exists():
        model = quantize(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), format)
        if path is None:
            return model
        write_gguf(model, path)
    return from_gguf(path)


def typed_lines() -> Iterator[str]:
    """Until an empty line, or the end of input."""
    try:
        while line := input("> "):
            yield line
    except EOFError:
        return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--format", choices=["q8_0", "q4_k_m", "q4_0"], default="q8_0")
    parser.add_argument("--gguf", type=Path, help="a file; SmolLM2's is written if there is none")
    parser.add_argument("--tokenizer", default=NAME, help="the model that the file was made from")
    parser.add_argument("--say", action="append", help="a message, in place of typing; repeatable")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    options = parser.parse_args()
    if options.tokenizer != NAME and not (options.gguf and options.gguf.exists()):
        parser.error("--tokenizer needs --gguf with a file that exists")

    model = load(options.format, options.gguf)
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    chat = []
    for message in options.say or typed_lines():
        chat.append({"role": "user", "content": message})
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        tokens = model.generate(
            **prompt, max_new_tokens=options.max_new_tokens, do_sample=False, streamer=streamer
        )
        answer = tokens[0, prompt["input_ids"].shape[1] :]
        text = tokenizer.decode(answer, skip_special_tokens=True)
        chat.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    main()
