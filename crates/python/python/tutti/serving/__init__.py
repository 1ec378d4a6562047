"""The serving calls as PyTorch's operators, which make their own outputs, and work under `torch.compile` and in CUDA graphs."""

from tutti.serving._experts import Dispatched, Experts
from tutti.serving._norm import AllReduceNorm

__all__ = ["AllReduceNorm", "Dispatched", "Experts"]
