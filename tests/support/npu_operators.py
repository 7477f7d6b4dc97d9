"""Stand-ins for torch_npu's operators, which enforce the rules on the vendor's pages.

They compute in plain torch. Where a page promises nothing, they give NaN.
"""

import itertools

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NO_LIMIT = 2147483647


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=NO_LIMIT,
    next_tockens=NO_LIMIT,
    inner_precise=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
):
    assert query.dtype == key.dtype == value.dtype and query.dtype in DTYPES
    assert key.shape == value.shape and 1 <= query.shape[-1] == key.shape[-1] <= 768
    assert head_num == query.shape[-2] <= 256 and head_num % key.shape[-2] == 0
    assert query.numel() and key.numel() and 0 < keep_prob <= 1
    assert padding_mask is None and prefix is None and inner_precise in (0, 2)
    assert atten_mask is None or atten_mask.dtype in (torch.bool, torch.uint8)
    if atten_mask is not None and sparse_mode in (2, 3, 4):
        assert atten_mask.shape == (2048, 2048)
        assert atten_mask[:3, :3].tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 0]]

    def attend(q, k, v):
        hidden = _hidden(q, k, atten_mask, sparse_mode, pre_tockens, next_tockens)
        return _attend(q, k, v, pse, hidden, scale, keep_prob)

    if input_layout == "BSND":
        assert query.dim() == 4 and actual_seq_qlen is None and actual_seq_kvlen is None
        out = attend(query, key, value)
    else:
        assert input_layout == "TND" and query.dim() == 3 and pse is None
        assert atten_mask is None or atten_mask.dim() == 2
        assert 1 <= len(actual_seq_qlen) <= 1024 and actual_seq_qlen[0] > 0
        lengths_q, lengths_k = (
            [end - start for start, end in itertools.pairwise([0, *ends])]
            for ends in (actual_seq_qlen, actual_seq_kvlen)
        )
        parts = (
            query[None].split(lengths_q, 1),
            *(x[None].split(lengths_k, 1) for x in (key, value)),
        )
        out = torch.cat([attend(*sequence)[0] for sequence in zip(*parts, strict=True)])
    unused = out.new_empty(0, dtype=torch.float32)
    return out, unused, unused.clone(), unused.clone(), 0, 0, 0


def _hidden(q, k, atten_mask, sparse_mode, before, after):
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    ahead = torch.arange(keys, device=q.device) - torch.arange(queries, device=q.device)[:, None]
    if atten_mask is None:  # the mode is then ignored
        return ahead > keys
    if sparse_mode in (0, 1):
        assert sparse_mode == 1 or before == after == NO_LIMIT
        assert atten_mask.shape[:-2] in ((), (1, 1), (batch, 1), (batch, heads))
        assert atten_mask.shape[-2:] == (queries, keys)
        return atten_mask.bool()
    if sparse_mode == 2:
        return ahead > 0
    ahead = ahead - (keys - queries)
    return {3: ahead > 0, 4: (ahead > after) | (-ahead > before)}[sparse_mode]


def _attend(q, k, v, pse, hidden, scale, keep_prob):
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    k, v = (x.float().repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k)
    if pse is not None:
        assert pse.dtype == q.dtype and pse.shape[1::2] == (heads, keys)
        assert pse.shape[::2] in ((batch, queries), (batch, 1), (1, queries))
        scores = scores + pse
    weights = (scores.masked_fill(hidden, -torch.inf) * scale).softmax(-1)
    if keep_prob < 1:
        weights = weights * (torch.rand_like(weights) < keep_prob) / keep_prob
    return torch.einsum("bhij,bjhd->bihd", weights, v).to(q.dtype)


def npu_rms_norm(self, gamma, epsilon=1e-6):
    assert 2 <= self.dim() <= 8 and self.dtype in DTYPES and self.numel()
    assert gamma.shape == self.shape[-1:] and gamma.dtype in (self.dtype, torch.float32)
    x = self.float()
    rstd = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma.float()).to(self.dtype), rstd


def npu_swiglu(self, dim=-1):
    assert self.dtype in DTYPES and self.is_contiguous()
    assert self.numel() and self.shape[dim] % 2 == 0
    gate, up = self.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(self.dtype)


def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    batch, length, heads, dim = self.shape
    assert self.dtype == r1.dtype == r2.dtype and self.dtype in DTYPES and r1.shape == r2.shape
    assert 0 < dim < 896 and dim % 2 == 0 and batch < 1000 and heads < 1000
    x = self.float()
    if rotary_mode == "half":
        assert r1.shape in ((1, length, 1, dim), (batch, length, 1, dim), self.shape)
        assert batch * heads <= 1024 or not r1.requires_grad
        turned = torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1)
    else:
        assert rotary_mode == "interleave" and r1.shape == (1, length, 1, dim)
        assert batch * heads < 1000
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return (x * r1.float() + turned * r2.float()).to(self.dtype)


OPERATORS = (npu_fusion_attention, npu_rms_norm, npu_swiglu, npu_rotary_mul)
