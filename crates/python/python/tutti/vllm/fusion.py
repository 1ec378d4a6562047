"""A pass of vLLM's compiler, which turns an all-reduce and the norm after it into the fused call."""

from typing import Any

import torch
from torch import Tensor, fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.distributed import get_tp_group


@torch.library.custom_op("tutti::vllm_all_reduce_norm", mutates_args=())
def all_reduce_norm(input: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    outputs: tuple[Tensor, Tensor] = get_tp_group().device_communicator.all_reduce_norm(input, residual, weight, epsilon)
    return outputs


all_reduce_norm.register_fake(lambda input, *_: (input.new_empty(input.shape), input.new_empty(input.shape)))


def named_arguments(node: Any, target: Any) -> dict[str, Any] | None:
    """Those of a node, if it is a call of this operator."""
    names = [argument.name for argument in target._schema.arguments]
    if not isinstance(node, fx.Node) or node.target is not target:
        return None
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def can_fuse(norm: dict[str, Any]) -> bool:
    tensors = [norm["x"], norm["x_residual"], norm["weight"]]
    if norm["weight"] is None or norm.get("variance_size") is not None or len(norm["x"].users) > 1:
        return False
    types, width = {tensor.meta["val"].dtype for tensor in tensors}, norm["weight"].meta["val"].shape[-1]
    return types in ({torch.float16}, {torch.bfloat16}, {torch.float32}) and bool(width <= 32768)


class AllReduceNormPass(InductorPass):
    """It serves batches of every size, since a token's bits would otherwise depend on which graph has run."""

    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            norm = named_arguments(node, torch.ops.vllm_ir.fused_add_rms_norm.default)
            reduction = named_arguments(norm["x"], torch.ops.vllm.all_reduce.default) if norm else None
            if norm and reduction and reduction["group_name"] == get_tp_group().unique_name and can_fuse(norm):
                node.target = torch.ops.tutti.vllm_all_reduce_norm.default
                node.args, node.kwargs = (reduction["tensor"], norm["x_residual"], norm["weight"], norm["epsilon"]), {}
                graph.erase_node(norm["x"])


class PassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        # That pass would hand the same calls to FlashInfer.
        config.compilation_config.pass_config.fuse_allreduce_rms = False
        super().configure(config)
        # It follows the removal of reshapes that change nothing, and precedes the other fusions of norms.
        self.passes.insert(int(self.pass_config.eliminate_noops), AllReduceNormPass())
