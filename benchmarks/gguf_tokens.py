"""Whether `from_gguf` gives llama.cpp's greedy tokens on the same files.

python benchmarks/gguf_tokens.py LLAMA/llama-completion HuggingFaceTB/SmolLM2-135M-Instruct FILE...

Both round activations, so they may part where two tokens nearly tie. Each of our choices is
therefore made after llama.cpp's text so far, and a miss shows how far its token was behind ours.
"""

import argparse
import subprocess

import torch
from transformers import AutoTokenizer

from kernel_loader.integrations.transformers import from_gguf

QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a list.")


def their_text(program: str, path: str, prompt: str, tokens: int) -> str:
    options = f"-n {tokens} -t {torch.get_num_threads()} -c 512 --temp 0 -no-cnv --special"
    options += " --no-display-prompt --no-warmup -ctk f32 -ctv f32"
    command = [program, "-m", path, "-p", prompt, *options.split()]
    run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return run.stdout.decode().removesuffix("\n\n").removesuffix(" [end of text]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", help="the path of llama-completion")
    parser.add_argument("tokenizer", help="the original model's name or folder")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    for path in options.files:
        model = from_gguf(path)
        for question in QUESTIONS:
            chat = [{"role": "user", "content": question}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            answer = their_text(options.program, path, text, options.tokens)
            prompt, theirs = (tokenizer.encode(s, add_special_tokens=False) for s in (text, answer))
            with torch.no_grad():
                logits = model(torch.tensor([prompt + theirs[:-1]])).logits[0, -len(theirs) :]
            gaps = logits.amax(1) - logits[range(len(theirs)), theirs]
            ours = model.generate(
                torch.tensor([prompt]), max_new_tokens=len(theirs), do_sample=False
            )[0, len(prompt) :].tolist()
            run = next((i for i, token in enumerate(ours) if token != theirs[i]), len(ours))
            print(
                f"{path}: {(gaps == 0).sum()} of {len(theirs)} choices alike, the largest gap "
                f"{gaps.max():.2f}; generate gives the first {run}"
            )


if __name__ == "__main__":
    main()
