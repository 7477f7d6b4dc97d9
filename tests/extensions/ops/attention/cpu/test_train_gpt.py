"""examples/train_gpt.py: our kernel and SDPA follow the same loss curve."""

import argparse
import runpy
from pathlib import Path

import pytest
import torch

from tests import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "train_gpt.py"))


def curve(attention, **options):
    text = Path(argparse.__file__).read_bytes()
    with torch.random.fork_rng(devices=[]):
        return torch.tensor(EXAMPLE["train"](attention, text, length=80, **options))


def test_the_loss_curves_agree(attention):
    def halved_key_gradient(q, k, v, causal):
        return attention(q, (k + k.detach()) / 2, v, causal=causal)

    ours, theirs, faulty = (
        curve(function, steps=30)
        for function in (attention, EXAMPLE["torch_attention"], halved_key_gradient)
    )
    assert ours[-1] < 0.6 * ours[0]
    assert (ours - theirs).abs().max() < 1e-4 < (faulty - theirs).abs().max()


@pytest.mark.slow
def test_the_loss_curves_agree_under_autocast(attention):
    functions = attention, EXAMPLE["torch_attention"]
    ours, theirs = (curve(function, steps=30, bfloat16=True) for function in functions)
    assert (ours - theirs).abs().max() < 0.01


def test_the_command_prints_both_curves(capsys):
    with torch.random.fork_rng(devices=[]):
        EXAMPLE["main"](["--steps", "2", "--length", "16"])
    heading, *_, verdict = capsys.readouterr().out.splitlines()
    assert heading.split() == ["step", "flash_attention_cpu", "torch", "SDPA"]
    assert float(verdict.split()[-1]) < 1e-4


@pytest.mark.parametrize("flags", [["--steps", "0"], ["--length", "0"], ["--text", "absent.txt"]])
def test_the_command_names_a_bad_option(capsys, flags):
    with pytest.raises(SystemExit):
        EXAMPLE["main"](flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]
