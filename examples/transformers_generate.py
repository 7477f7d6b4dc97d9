"""Generate text with a transformers model. Downloads SmolLM2-135M-Instruct."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernel_loader.integrations.transformers import register

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

register()
model = AutoModelForCausalLM.from_pretrained(
    NAME, attn_implementation="kernel_loader", dtype=torch.float32
)
tokenizer = AutoTokenizer.from_pretrained(NAME)
chat = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

ours = model.generate(**prompt, max_new_tokens=24, do_sample=False)
print(tokenizer.decode(ours[0, prompt["input_ids"].shape[1] :]))

model.set_attn_implementation("eager")
assert torch.equal(ours, model.generate(**prompt, max_new_tokens=24, do_sample=False))
print("Eager attention gives the same tokens.")
