"""The serving calls, against PyTorch's own arithmetic. The Rust suite checks their bits."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import in_group
from safetensors.torch import save_file
from torch.nn.functional import rms_norm
from torch.testing import assert_close

import tutti
import tutti.distributed
import tutti.serving

WIDTH, EXPERTS, TOP_K, TOKENS = 200, 4, 3, [5, 9]


def random(seed, *shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def dequantized(narrow, scales, group):
    return narrow.float() * scales.repeat_interleave(group, -1)[..., : narrow.shape[-1]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_norm_agrees_with_pytorch(device, dtype):
    def body(rank):
        norm = tutti.serving.AllReduceNorm(tutti.distributed.communicator(), WIDTH, dtype, device)
        *inputs, residual = (random(seed, 2, 3, WIDTH, dtype=dtype, device=device) for seed in range(3))
        weight, bias = random(4, 2, WIDTH, dtype=dtype, device=device)
        summed = ((inputs[0] + inputs[1]).float() + bias + residual).to(dtype)
        expected = rms_norm(summed.float(), [WIDTH], 1 + weight.float(), 1e-5).to(dtype)
        assert_close(norm(inputs[rank], residual, weight, 1e-5, bias=bias, weight_offset=1), (expected, summed))
        assert torch.equal(norm(inputs[rank], None, None, bias=bias)[0], inputs[0] + inputs[1] + bias)

        for scale, group in (torch.tensor([0.05], device=device), WIDTH), ("row", WIDTH), ("group", 128):
            output, _, narrow, scales = norm.quantized(inputs[rank], residual, weight, scale=scale)
            assert_close(dequantized(narrow, scales, group), output.float(), rtol=1 / 16, atol=1e-4)

    in_group(2, body)


def mixture(rank, device):
    """A rank's tokens, ids and weights."""
    ids = random(rank, TOKENS[rank], EXPERTS + 1, device=device).topk(TOP_K).indices - 1
    tokens, weights = random(10 + rank, TOKENS[rank], WIDTH, device=device), random(20 + rank, *ids.shape, device=device)
    return tokens.requires_grad_(), ids, weights.requires_grad_()


def layer(experts, tokens, ids, weights):
    """Expert e takes the sine of e + 1 times its row."""
    sent = experts.dispatch(tokens, ids)
    local = torch.searchsorted(sent.offsets, torch.arange(experts.max_rows, device=ids.device, dtype=torch.int32), right=True)
    return experts.combine(torch.sin(sent.rows * (experts.comm.rank * experts.local_experts + local)[:, None]), sent, weights)


def serial_layer(tokens, ids, weights):
    return (torch.sin(tokens[:, None] * (ids + 1)[..., None]) * weights[..., None]).sum(1)


def new_experts(device):
    return tutti.serving.Experts(tutti.distributed.communicator(), EXPERTS, TOP_K, WIDTH, torch.float32, 9, device, alignment=4)


@pytest.mark.parametrize("compiles", [False, True])
def test_experts_and_their_gradients_agree_with_pytorch(device, compiles):
    def body(rank):
        experts, (tokens, ids, weights) = new_experts(device), mixture(rank, device)
        call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
        outputs = call(experts, tokens, ids, weights), serial_layer(tokens, ids, weights)
        assert_close(*outputs)
        direction = random(30 + rank, *tokens.shape, device=device)
        assert_close(*(torch.autograd.grad(output, [tokens, weights], direction) for output in outputs), atol=1e-4, rtol=1e-5)

    in_group(2, body)


def test_a_dispatch_carries_e4m3_and_payloads(device):
    def body(rank):
        experts, all_ranks = new_experts(device), [mixture(rank, device) for rank in range(2)]
        tokens, ids, weights = all_ranks[rank]
        sent = experts.dispatch(tokens, ids, [weights, ids[:, 0]], quantize=True)
        assert sent.counts.sum() == (sent.origins >= 0).sum() == sum((ids // 2 == rank).sum() for _, ids, _ in all_ranks) > 0
        for row in (sent.origins >= 0).nonzero()[:, 0]:
            source, token = divmod(int(sent.origins[row]) // TOP_K, 9)
            tokens, ids, weights = (tensor[token].detach() for tensor in all_ranks[source])
            assert_close(dequantized(sent.rows[row], sent.scales[row], 128), tokens, rtol=1 / 16, atol=1e-4)
            assert torch.equal(sent.payloads[0][row], weights) and sent.payloads[1][row] == ids[0]

    in_group(2, body)


def test_the_operators_run_in_inductor_and_in_cuda_graphs(device):
    def body(rank):
        experts, (tokens, ids, weights) = new_experts(device), mixture(0, device)
        norm = tutti.serving.AllReduceNorm(experts.comm, WIDTH, torch.float32, device)

        def step():
            sent = experts.dispatch(tokens, ids)
            return norm(experts.combine(sent.rows, sent, weights), tokens, tokens[0])[0]

        def expected():
            return rms_norm(tokens * (1 + 2 * (weights * (ids >= 0)).sum(1, keepdim=True)), [WIDTH], tokens[0], 1e-6)

        with torch.no_grad():
            ids = ids.int()
            assert_close(torch.compile(step, fullgraph=True)(), expected(), atol=1e-4, rtol=1e-4)
            if device == "cuda":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    output = step()
                ids.copy_(ids.flip(0))
                graph.replay()
                assert_close(output, expected(), atol=1e-4, rtol=1e-4)

    in_group(2, body)


def test_numpy_arrays_halves_and_mistakes():
    def body(comm):
        norm, rows = tutti.AllReduceNorm(comm, 4, np.float16), np.ones((2, 8), np.float16)
        norm.run(rows[:, ::2], weight=np.full(4, 3, np.float16))
        assert rows.tolist() == [[3, 1] * 4] * 2
        with pytest.raises(tutti.UnsupportedTypeError, match="`weight` has float64, and must have f16"):
            norm.run(rows[:, :4], weight=np.ones(4))
        with pytest.raises(tutti.InvalidArgumentError, match=r"shape \[2, 8\], which does not end in 4"):
            norm.run(rows)

        experts, token = tutti.Experts(comm, 2, 1, 1, "float32", 1), np.full((1, 1), 5 + comm.rank, "float32")
        routing = {name: np.empty(length, "int32") for name, length in [("counts", 1), ("offsets", 2), ("origins", 2)]}
        rows = np.zeros((2, 1), "float32")
        experts.dispatch(token, np.array([1], "int32"), half="send")
        experts.dispatch(rows=rows, **routing, half="receive")
        assert rows[:, 0].tolist() == [[0, 0], [5, 6]][comm.rank]
        comm.barrier()
        with pytest.raises(tutti.InvalidArgumentError, match="rank 1 chose expert 2 for its token 0") as error:
            experts.dispatch(token, np.array([2 * comm.rank], "int32"), rows=rows, **routing)
        assert error.value.ranks == (1,) and error.value.is_fatal

    tutti.spawn(2, body, timeout=20)


def test_the_example_serves_the_tokens_of_one_process(tmp_path):
    config = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({**config, "model_type": "llama", "rms_norm_eps": 1e-5}))
    shapes = {"embed_tokens": [99, 48], "lm_head": [99, 48], "norm": [48]}
    for number in range(2):
        own = {f"self_attn.{name}_proj": [rows, 48] for name, rows in zip("qkvo", [48, 24, 24, 48])}
        own |= {"mlp.gate_proj": [70, 48], "mlp.up_proj": [70, 48], "mlp.down_proj": [48, 70]}
        own |= {"input_layernorm": [48], "post_attention_layernorm": [48]}
        shapes |= {f"layers.{number}.{name}": shape for name, shape in own.items()}
    weights = {f"model.{name}.weight": random(seed, *shape) / 3 for seed, (name, shape) in enumerate(shapes.items())}
    save_file(weights, tmp_path / "model.safetensors")
    llama = runpy.run_path(Path(__file__).parents[3] / "examples" / "serve_llama.py")["Llama"]

    def generate(comm):
        return llama(comm, tmp_path, torch.device("cpu")).generate([3, 1, 4, 1, 5], 12)

    [alone] = tutti.spawn(1, generate)
    assert tutti.spawn(3, generate) == [alone] * 3 and len(set(alone)) > 6
