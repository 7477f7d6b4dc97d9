"""What was made in inference mode serves in training too."""

import copy
import pickle

import pytest
import torch

from kernel_loader import KernelLoader, SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import with_grad
from tests.extensions.ops.attention.cpu.tools import assert_same, inputs, results

REAL = torch.arange(20) >= torch.tensor([[0], [7]])
INFO = SeqLenInfo.materialize(REAL)
MAKERS = {
    "materialize": lambda: {"seq_len_info_q": SeqLenInfo.materialize(REAL)},
    "from_lengths": lambda: {"seq_len_info_q": SeqLenInfo.from_lengths([20, 13])},
    "fields": lambda: {"seq_len_info_q": SeqLenInfo([20, 13], INFO.indices.clone())},
    "deep_copy": lambda: {"seq_len_info_q": copy.deepcopy(INFO)},
    "pickle": lambda: {"seq_len_info_q": pickle.loads(pickle.dumps(INFO))},
    "bool_mask": lambda: {"attn_mask": REAL.clone()[:, None, None].expand(2, 4, 20, 20)},
    "float_mask": lambda: {"attn_mask": REAL.float().log()[:, None, None], "causal": True},
    "slopes": lambda: {"alibi_slopes": torch.linspace(0, 1, 4).expand(2, 4)},
}


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
@pytest.mark.parametrize("maker", MAKERS)
def test_training_takes_options_made_in_inference_mode(backend, maker, draw):
    kernel = KernelLoader(strict=True).load(f"flash_attention_{backend}")
    arguments = with_grad(inputs(draw, 20, 20), "qkv")
    with torch.inference_mode():
        options = MAKERS[maker]()
    assert_same(results(kernel, arguments | options), results(kernel, arguments | MAKERS[maker]()))
