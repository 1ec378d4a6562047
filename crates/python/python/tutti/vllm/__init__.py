"""The plug-in for vLLM, which `TUTTI_VLLM=1` turns on.

It makes `tutti` the backend of the engine's groups. `communicator` makes the calls that vLLM would give to other libraries, and `fusion`
puts the fused all-reduce and norm into compiled models.
"""

import os
from pathlib import Path

from vllm import envs
from vllm.platforms import current_platform

import tutti_autoload
from tutti import UnavailableError

# Those of vLLM's own libraries that would take calls first.
OTHERS_OFF = {
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": "0",
}


def install() -> None:
    """Every process of an engine calls this, and some do twice."""
    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        raise UnavailableError("TUTTI_VLLM needs a vLLM that runs on CPUs or on NVIDIA's GPUs")
    tutti_autoload.register()
    os.environ.update(OTHERS_OFF)
    # vLLM's key for a compiled model does not tell whether that has our operator.
    if (cache := Path(envs.VLLM_CACHE_ROOT)).name != "tutti":
        os.environ["VLLM_CACHE_ROOT"] = str(cache / "tutti")

    platform = type(current_platform)
    communicator = "TuttiCpuCommunicator" if current_platform.is_cpu() else "TuttiCudaCommunicator"
    platform.dist_backend = "tutti"
    platform.get_device_communicator_cls = classmethod(lambda _: f"tutti.vllm.communicator.{communicator}")
    platform.get_pass_manager_cls = classmethod(lambda _: "tutti.vllm.fusion.PassManager")
    # The compiler cannot trace into our calls.
    platform.use_custom_op_collectives = classmethod(lambda _: True)
