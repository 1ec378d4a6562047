"""Dispatch and combine. The gradient of each is made by the other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tutti
from tutti.serving._handles import Handle, find, groups_in


class Dispatched(NamedTuple):
    """What a rank's experts have got. The rows from `offsets[-1]` on are not initialised."""

    rows: Tensor
    counts: Tensor
    offsets: Tensor
    origins: Tensor
    scales: Tensor | None
    payloads: list[Tensor]
    # Those of this rank's own tokens.
    ids: Tensor


class Experts(Handle):
    """All ranks make one together. `limits` are those of `tutti.Experts`."""

    def __init__(
        self,
        comm: tutti.Communicator,
        experts: int,
        top_k: int,
        width: int,
        dtype: torch.dtype,
        max_tokens: int,
        device: torch.device | str = "cpu",
        **limits: Any,
    ) -> None:
        super().__init__(comm, device)
        self.native = tutti.Experts(comm, experts, top_k, width, dtype, max_tokens, gpu=self.on_gpu, **limits)
        self.local_experts, self.max_rows, self.slots = self.native.local_experts, self.native.max_rows, max_tokens * top_k

    def dispatch(self, input: Tensor, ids: Tensor, payloads: Sequence[Tensor] = (), *, quantize: bool = False) -> Dispatched:
        """Sends each token's row to its experts. Only rows that are not quantized have a gradient."""
        if ids.dtype == torch.int64:
            # An id that is out of range stays so.
            ids = ids.clamp(-(2**31), 2**31 - 1).int()
        rows, counts, offsets, origins, scales, *received = dispatch(
            self.number, input, ids, [payload.detach() for payload in payloads], quantize, self.local_experts, self.max_rows
        )
        return Dispatched(rows, counts, offsets, origins, scales if quantize else None, received, ids)

    def combine(self, results: Tensor, dispatched: Dispatched, weights: Tensor | None = None) -> Tensor:
        """Returns the weighted sum of each token's results, which lie where its rows did."""
        weights = None if weights is None else weights.float()
        output: Tensor = combine(self.number, results, dispatched.offsets, dispatched.origins, dispatched.ids, weights)
        return output


def new_dispatched(input: Tensor, payloads: list[Tensor], quantize: bool, experts: int, rows: int) -> list[Tensor]:
    width = input.shape[-1]
    return [
        input.new_empty((rows, width), dtype=torch.float8_e4m3fn if quantize else input.dtype),
        *(input.new_empty(length, dtype=torch.int32) for length in (experts, experts + 1, rows)),
        input.new_empty((rows, groups_in(width) if quantize else 0), dtype=torch.float32),
        *(payload.new_empty((rows, *payload.shape[1:])) for payload in payloads),
    ]


@torch.library.custom_op("tutti::dispatch", mutates_args=())
def dispatch(
    handle: int, input: Tensor, ids: Tensor, payloads: list[Tensor], quantize: bool, experts: int, rows: int
) -> list[Tensor]:
    outputs = new_dispatched(input, payloads, quantize, experts, rows)
    named = dict(zip(["rows", "counts", "offsets", "origins", "scales"], outputs, strict=False))
    find(handle).native.dispatch(input, ids, payloads=payloads, quantize=quantize, payload_outputs=outputs[5:], **named)
    return outputs


@torch.library.custom_op("tutti::combine", mutates_args=())
def combine(handle: int, rows: Tensor, offsets: Tensor, origins: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
    output = rows.new_empty((*ids.shape[:-1], rows.shape[-1]))
    find(handle).native.combine(rows, offsets, origins, ids=ids, weights=weights, output=output)
    return output


@torch.library.custom_op("tutti::return_to_choices", mutates_args=())
def return_to_choices(handle: int, values: Tensor, origins: Tensor, ids: Tensor) -> Tensor:
    """Gives each of this rank's choices the value of its row, or 0. Every sum has at most one term that is not 0."""
    experts = find(handle)
    # Rows with no origin land in the last place.
    every_rank = values.new_zeros(experts.comm.size * experts.slots + 1).index_put_((origins,), values)
    own: Tensor = experts.comm.reduce_scatter(every_rank[:-1])
    return own[: ids.numel()].view(ids.shape)


dispatch.register_fake(lambda _handle, input, _ids, *others: new_dispatched(input, *others))
combine.register_fake(lambda _handle, rows, _offsets, _origins, ids, _weights: rows.new_empty((*ids.shape[:-1], rows.shape[-1])))
return_to_choices.register_fake(lambda _handle, values, _origins, ids: values.new_empty(ids.shape))


def save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.handle, _, ids, payloads, quantize, *_ = inputs
    ctx.payloads = len(payloads)
    ctx.mark_non_differentiable(*output[0 if quantize else 1 :])
    ctx.save_for_backward(output[2], output[3], ids)


def dispatch_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    return None, combine(ctx.handle, gradients[0], *ctx.saved_tensors, None), None, [None] * ctx.payloads, None, None, None


def save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.handle, *tensors = inputs
    ctx.save_for_backward(*tensors)


def combine_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    rows, offsets, origins, ids, weights = ctx.saved_tensors
    payloads = [] if weights is None else [weights.reshape(-1, ids.shape[-1])]
    # The same ids give the same places.
    at_rows, *_, received = dispatch(ctx.handle, gradient, ids, payloads, False, len(offsets) - 1, len(origins))
    has_token = (origins >= 0)[:, None]
    at_rows, of_weights = torch.where(has_token, at_rows, 0), None
    if weights is not None:
        if ctx.needs_input_grad[5]:
            of_weights = return_to_choices(ctx.handle, (at_rows.float() * rows.float()).sum(-1), origins, ids)
        weight = received.gather(1, (origins % ids.shape[-1]).long()[:, None])
        at_rows = (at_rows.float() * torch.where(has_token, weight, 0)).to(rows.dtype)
    return None, at_rows, None, None, None, of_weights


dispatch.register_autograd(dispatch_backward, setup_context=save_dispatch)
combine.register_autograd(combine_backward, setup_context=save_combine)
