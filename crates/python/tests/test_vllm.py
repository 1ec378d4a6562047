"""The plug-in, through vLLM's own distributed layer. `pip install vllm` is enough for these, which run on its CPU platform."""

import importlib.metadata
import importlib.util
import os
import sys

import pytest
import torch
from ranks import in_processes, values
from torch.fx.experimental.proxy_tensor import make_fx

import tutti

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")


def test_it_does_nothing_unless_it_is_asked_to(monkeypatch):
    [entry] = importlib.metadata.entry_points(group="vllm.general_plugins", name="tutti")
    monkeypatch.delenv("TUTTI_VLLM", raising=False)
    entry.load()()
    assert "tutti.vllm" not in sys.modules and "VLLM_DISABLE_PYNCCL" not in os.environ
    monkeypatch.setenv("TUTTI_VLLM", "maybe")
    with pytest.raises(ValueError, match="TUTTI_VLLM=maybe"):
        entry.load()()


def in_engine(tensor_ranks, pipeline_ranks, folder, body):
    def run(rank):
        os.environ.update(TUTTI_VLLM="1", VLLM_TARGET_DEVICE="cpu", VLLM_BATCH_INVARIANT="1", VLLM_HOST_IP="127.0.0.1")
        # With no GPU to look for, vLLM takes the Triton that its CUDA wheel brings.
        os.environ.update(VLLM_CACHE_ROOT=str(folder), CUDA_VISIBLE_DEVICES="")
        from vllm import distributed
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        with set_current_vllm_config(config := VllmConfig()):
            size = tensor_ranks * pipeline_ranks
            distributed.init_distributed_environment(size, rank, f"file://{folder}/store", rank, current_platform.dist_backend)
            distributed.initialize_model_parallel(tensor_ranks, pipeline_ranks)
            body(distributed, config)
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()

    in_processes(tensor_ranks * pipeline_ranks, run)


@needs_vllm
def test_it_carries_an_engines_groups(tmp_path):
    def body(distributed, _):
        tensors, stages = distributed.get_tp_group(), distributed.get_pp_group()
        assert {torch.distributed.get_backend(group.device_group) for group in (tensors, stages)} == {"tutti"}
        inputs, me = [values(rank, 4, 6) for rank in tensors.ranks], tensors.rank_in_group
        own, total = inputs[me], sum(inputs)
        assert torch.equal(distributed.tensor_model_parallel_all_reduce(own), total)
        assert torch.equal(tensors.all_gather(own), torch.cat(inputs, -1))
        assert torch.equal(tensors.reduce_scatter(own, 0), total.chunk(2)[me])
        assert torch.equal(tensors.reduce_scatterv(own, 0, [1, 3]), total.split([1, 3])[me])
        assert torch.equal(tensors.all_gatherv([own[: 1 + me]], 0, [1, 2])[0], torch.cat([inputs[0][:1], inputs[1][:2]]))
        assert torch.equal(tensors.broadcast(own.clone(), 1), inputs[1])
        gathered = tensors.gather(own, 1, 0)
        assert gathered is None if me == 0 else torch.equal(gathered, torch.cat(inputs))
        if stages.is_first_rank:
            stages.send_tensor_dict({"rows": own, "step": 7})
        else:
            received = stages.recv_tensor_dict()
            assert torch.equal(received["rows"], values(stages.prev_rank, 4, 6)) and received["step"] == 7
        with pytest.raises(tutti.MismatchError):
            tensors.all_reduce(own[me:])

    in_engine(2, 2, tmp_path, body)


@needs_vllm
def test_its_pass_fuses_an_all_reduce_with_its_norm(tmp_path):
    def body(distributed, config):
        from vllm import ir
        from vllm.platforms import current_platform
        from vllm.utils.import_utils import resolve_obj_by_qualname

        def model(rows, residual, weight):
            rows, residual = ir.ops.fused_add_rms_norm(distributed.tensor_model_parallel_all_reduce(rows), residual, weight, 0.1)
            # This sum has another use, so it must stay.
            total = distributed.tensor_model_parallel_all_reduce(rows)
            return *ir.ops.fused_add_rms_norm(total, residual, weight, 0.1), total

        inputs = values(torch.distributed.get_rank(), 3, 16), values(8, 3, 16), values(9, 16)
        graph, manager = make_fx(model)(*inputs), resolve_obj_by_qualname(current_platform.get_pass_manager_cls())()
        manager.configure(config)
        [fusion] = [each for each in manager.passes if type(each).__module__.startswith("tutti")]
        fusion(graph.graph)
        graph.recompile()
        targets = [node.target for node in graph.graph.nodes]
        assert [targets.count(op.default) for op in (torch.ops.tutti.vllm_all_reduce_norm, torch.ops.vllm.all_reduce)] == [1, 1]
        torch.testing.assert_close(graph(*inputs), model(*inputs))

    in_engine(2, 1, tmp_path, body)
