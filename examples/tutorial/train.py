"""Fits a line with DistributedDataParallel, on GPUs if there are any."""

import os

import torch
import torch.distributed as dist

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group("tutti")

torch.manual_seed(dist.get_rank())  # Each rank has data of its own.
line = torch.nn.Linear(1, 1, device=device)
model = torch.nn.parallel.DistributedDataParallel(line)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    x = torch.randn(32, 1, device=device)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), 3 * x + 2).backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"y = {line.weight.item():.2f} x + {line.bias.item():.2f}")
dist.destroy_process_group()
