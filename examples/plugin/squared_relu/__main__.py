"""Shows which backend serves each kind of call, and checks its answer."""

import torch

from kernel_loader import KernelLoader

squared_relu = KernelLoader().load("squared_relu")
x = torch.linspace(-2, 2, 1000).reshape(10, 100).T
inputs = {"float32": x, "float64": x.double(), "with a gradient": x.clone().requires_grad_()}
if torch.cuda.is_available():
    inputs["on the GPU"] = x.cuda()

for kind, given in inputs.items():
    torch.testing.assert_close(squared_relu(given), given.clamp(min=0) ** 2)
    print(f"{kind}: {squared_relu.select(given)}")

running_peak = KernelLoader().load("running_peak")
peak, halves = torch.zeros(10), x.bfloat16()
for batch in halves.split(25):
    running_peak(batch, peak)
assert torch.equal(peak, halves.abs().amax(0).float())
print(f"a state: {running_peak.select(halves, peak)}")
