"""The fused all-reduce and RMSNorm."""

from typing import Any, Literal

import torch
from torch import Tensor

import tutti
from tutti.serving._handles import Handle, find, groups_in


class AllReduceNorm(Handle):
    """All ranks make one together, for rows of one width and type. Its calls have no gradients."""

    def __init__(self, comm: tutti.Communicator, width: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        super().__init__(comm, device)
        self.native = tutti.AllReduceNorm(comm, width, dtype, gpu=self.on_gpu)

    def __call__(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        epsilon: float = 1e-6,
        *,
        bias: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """Returns the normalised rows and the new residual."""
        output, new_residual = all_reduce_norm(self.number, input, residual, bias, weight, epsilon, weight_offset, None, None)
        return output, new_residual

    def quantized(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        epsilon: float = 1e-6,
        *,
        scale: Tensor | Literal["row", "group"],
        bias: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also returns the normalised rows as e4m3, and their scales: the one given, or one for each row or group of 128."""
        scaling, given = (scale, None) if isinstance(scale, str) else ("static", scale)
        outputs = all_reduce_norm(self.number, input, residual, bias, weight, epsilon, weight_offset, scaling, given)
        return outputs[0], outputs[1], outputs[2], outputs[3] if given is None else given


def new_outputs(input: Tensor, scaling: str | None) -> list[Tensor]:
    outputs = [input.new_empty(input.shape), input.new_empty(input.shape)]
    if scaling:
        outputs.append(input.new_empty(input.shape, dtype=torch.float8_e4m3fn))
    if scaling and scaling != "static":
        each = groups_in(input.shape[-1]) if scaling == "group" else 1
        outputs.append(input.new_empty((*input.shape[:-1], each), dtype=torch.float32))
    return outputs


@torch.library.custom_op("tutti::all_reduce_norm", mutates_args=())
def all_reduce_norm(
    handle: int,
    input: Tensor,
    residual: Tensor | None,
    bias: Tensor | None,
    weight: Tensor | None,
    epsilon: float,
    weight_offset: float,
    scaling: str | None,
    scale: Tensor | None,
) -> list[Tensor]:
    outputs = new_outputs(input, scaling)
    named = {"scales": scale, **dict(zip(["output", "new_residual", "quantized", "scales"], outputs, strict=False))}
    named |= {"residual": residual, "bias": bias, "weight": weight}
    find(handle).native.run(input, epsilon=epsilon, weight_offset=weight_offset, scaling=scaling or "static", **named)
    return outputs


@all_reduce_norm.register_fake
def _(_handle: int, input: Tensor, *others: Any) -> list[Tensor]:
    return new_outputs(input, others[-2])
