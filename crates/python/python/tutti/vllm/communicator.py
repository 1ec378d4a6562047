"""A group's calls. Those that are not here go through `torch.distributed`, and so through the backend."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

import tutti
import tutti.distributed


class TuttiCommunicator(DeviceCommunicatorBase):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        parallel_state.set_custom_all_reduce(False)
        super().__init__(*arguments, **keywords)
        self.comm = tutti.distributed.communicator(self.device_group)
        self.on_gpu = self.device.type == "cuda"
        self.norms: dict[tuple[int, torch.dtype], tutti.AllReduceNorm] = {}
        if self.on_gpu:
            self.comm.attach(self.device.index)

    def all_reduce(self, input_: Tensor) -> Tensor:
        output = input_.new_empty(input_.shape)
        self.comm.all_reduce(input_, output)
        return output

    def all_reduce_norm(self, input_: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """The first call of a width sets it up. vLLM makes that before it captures a graph."""
        if (key := (input_.shape[-1], input_.dtype)) not in self.norms:
            self.norms[key] = tutti.AllReduceNorm(self.comm, *key, gpu=self.on_gpu)
        output, new_residual = input_.new_empty(input_.shape), input_.new_empty(input_.shape)
        self.norms[key].run(input_, output, residual=residual, new_residual=new_residual, weight=weight, epsilon=epsilon)
        return output, new_residual

    def all_gatherv(self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None) -> Any:
        if not isinstance(input_, Tensor):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        return self.comm.all_gather(input_.movedim(dim, 0), counts=sizes).movedim(0, dim).contiguous()

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        own: Tensor = self.comm.reduce_scatter(input_.movedim(dim, 0), counts=sizes)
        return own.movedim(0, dim).contiguous()

    def reduce_scatterv_into_output(self, input_: Tensor, output: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        self.comm.reduce_scatter(input_.movedim(dim, 0), output.movedim(dim, 0), counts=sizes)
        return output

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        dist.broadcast(tensor, self.ranks[src], self.device_group)
        return tensor

    def batch_isend_irecv(self, p2p_ops: list[Any]) -> None:
        """Of each operation, vLLM may fill in only the fields that are read here."""
        operations = [dist.P2POp(op.op, op.tensor, group=self.device_group, group_peer=op.group_peer) for op in p2p_ops]
        for work in dist.batch_isend_irecv(operations) if operations else []:
            work.wait()

    def destroy(self) -> None:
        self.norms.clear()
        self.comm.close()
        super().destroy()


class TuttiCpuCommunicator(TuttiCommunicator, CpuCommunicator):
    def _all_group_ranks_share_shm_group_name(self) -> bool:
        """Keeps vLLM from its own shared memory."""
        return False


class TuttiCudaCommunicator(TuttiCommunicator, CudaCommunicator):
    """vLLM captures graphs only with one of its own classes."""
