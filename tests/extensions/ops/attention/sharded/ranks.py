"""What each rank checks under torchrun; started by test_distributed_attention.py."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import kernel_loader
from kernel_loader import KernelLoader, SeqLenInfo
from tests.support.dropins import OURS, assert_near


def data_parallel_training_matches_one_process():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    alone, inputs = copy.deepcopy(layer), torch.randn(3, 4, 9, 16)

    def train(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for batch in batches:
            optimizer.zero_grad()
            (model(batch) - batch.flip(1)).square().mean().backward()
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    with kernel_loader.override_sdpa(KernelLoader(prefer=OURS, strict=True)):
        ours = train(DistributedDataParallel(layer), inputs.chunk(2, 1)[dist.get_rank()])
    assert_near(ours, train(alone, inputs))


def check_sharded(attention, mesh, tensors, placements, **options):
    """Tensors that have no placement stay plain."""
    leaves = {name: x.double().requires_grad_() for name, x in tensors.items()}
    sharded = dict(tensors)
    for name, placement in placements.items():
        sharded[name] = distribute_tensor(tensors[name], mesh, [placement]).requires_grad_()
    want, want_lse = KernelLoader().load("flash_attention_reference")(
        **leaves, **options, return_lse=True
    )
    assert attention.select(**sharded, **options) == OURS
    with CommDebugMode() as communication:
        got, lse = attention(**sharded, **options, return_lse=True)
    assert communication.get_total_counts() == 0
    assert got.placements == (placements["q"],)
    assert_near(got.full_tensor(), want)
    torch.testing.assert_close(lse.full_tensor(), want_lse)
    got.full_tensor().square().sum().backward()
    want.square().sum().backward()
    for name in placements:
        assert_near(sharded[name].grad.full_tensor(), leaves[name].grad)


def dtensors_run_locally(attention, mesh):
    q, k, v = torch.randn(3, 7, 4, 8), torch.randn(3, 7, 2, 8), torch.randn(3, 7, 2, 8)
    plain = dict(q=q, k=k, v=v)
    extras = dict(attn_mask=torch.randn(3, 1, 7, 7), sinks=torch.randn(4))
    for placement in (Shard(0), Shard(2), Replicate()):
        alike = dict.fromkeys(plain, placement)
        check_sharded(attention, mesh, plain, alike, causal=True, alibi_slopes=torch.rand(3, 4))
        check_sharded(attention, mesh, plain, alike, seq_len_info_q=SeqLenInfo([7, 2, 5]))
        replicated = dict.fromkeys([*extras, "k", "v"], Replicate())
        check_sharded(attention, mesh, plain | extras, {"q": placement, **replicated})
    one_head = dict(q=q, k=k[:, :, :1], v=v[:, :, :1])
    check_sharded(attention, mesh, one_head, dict(q=Shard(2), k=Replicate(), v=Replicate()))
    packed = {name: x[0] for name, x in plain.items()}
    by_head = dict.fromkeys(plain, Shard(1))
    check_sharded(attention, mesh, packed, by_head, seq_len_info_q=SeqLenInfo([3, 4]))

    heads_first = q.transpose(1, 2).contiguous()
    out = kernel_loader.scaled_dot_product_attention(
        *[distribute_tensor(heads_first, mesh, [Shard(1)])] * 3, is_causal=True
    )
    assert isinstance(out, DTensor) and out.placements == (Shard(1),)
    assert_near(out.full_tensor(), attention(q, q, q, causal=True).transpose(1, 2))


def a_compiled_call_is_one_graph(attention, mesh):
    x = torch.randn(2, 7, 4, 8)
    attend = torch.compile(lambda x: attention(x, x, x), fullgraph=True, backend="aot_eager")
    assert_near(attend(distribute_tensor(x, mesh, [Shard(2)])).full_tensor(), attention(x, x, x))


def other_placements_are_errors(attention, mesh):
    def sharded(heads, dim):
        return distribute_tensor(torch.randn(2, 6, heads, 8), mesh, [Shard(dim)])

    with pytest.raises(ValueError, match="only be sharded by batch entry, by sequence or by head"):
        attention(*[sharded(2, 3)] * 3)
    with pytest.raises(ValueError, match="do not split evenly"):
        attention(sharded(6, 2), sharded(3, 2), sharded(3, 2))
    with pytest.raises(ValueError, match="k has placements"):
        attention(sharded(2, 2), sharded(2, 0), sharded(2, 2))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    dist.barrier()  # so that both ranks find the cache cold
    kernel = KernelLoader(prefer=OURS, strict=True).load("flash_attention")
    device_mesh = init_device_mesh("cpu", (2,))
    data_parallel_training_matches_one_process()
    dtensors_run_locally(kernel, device_mesh)
    a_compiled_call_is_one_graph(kernel, device_mesh)
    other_placements_are_errors(kernel, device_mesh)
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.destroy_process_group()
