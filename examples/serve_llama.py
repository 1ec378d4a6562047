"""Serves a Llama-style model with tensor parallelism, on CPUs or with a GPU for each rank:

    pip install huggingface_hub safetensors tokenizers
    tutti run -n 3 -- python examples/serve_llama.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

The model is a folder, or a name on the Hugging Face Hub. The number of ranks must divide that of its key-value heads.

Each rank has a slice of the heads and of the feed-forward layer. So each half of a layer ends in a sum over the ranks, the residual,
and the next half's norm: one call.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

import tutti
import tutti.serving

# The dimension along which each kind of weight is split.
SPLITS = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}


class Llama:
    def __init__(self, comm: tutti.Communicator, folder: Path, device: torch.device) -> None:
        config = self.config = json.loads((folder / "config.json").read_text("utf-8"))
        if config.get("model_type") != "llama" or config.get("rope_scaling") or config.get("attention_bias"):
            sys.exit("this example knows only plain Llama models, with no scaling of positions and no biases")
        if config["num_key_value_heads"] % comm.size:
            sys.exit(f"{comm.size} ranks cannot share {config['num_key_value_heads']} key-value heads")
        self.weights = {}
        for file in folder.glob("*.safetensors"):
            for name, weight in load_file(file).items():
                if (dim := SPLITS.get(name.split(".")[-2])) is not None:
                    weight = weight.tensor_split(comm.size, dim)[comm.rank]
                self.weights[name.removeprefix("model.").removesuffix(".weight")] = weight.to(device, torch.float32)
        self.head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.frequencies = config.get("rope_theta", 10000.0) ** -(torch.arange(0, self.head, 2, device=device) / self.head)
        self.norm = tutti.serving.AllReduceNorm(comm, config["hidden_size"], torch.float32, device)
        # The keys and the values of each layer, for all tokens so far.
        self.cache: dict[str, tuple[Tensor, Tensor]] = {}
        self.length = 0

    def rotate(self, heads: Tensor) -> Tensor:
        angles = torch.arange(self.length, self.length + heads.shape[1], device=heads.device).outer(self.frequencies)
        first, second = heads.chunk(2, -1)
        return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)

    def attend(self, layer: str, rows: Tensor) -> Tensor:
        projections = (linear(rows, self.weights[f"{layer}.self_attn.{name}_proj"]) for name in "qkv")
        queries, keys, values = (projected.unflatten(-1, (-1, self.head)).transpose(0, 1) for projected in projections)
        queries, keys = self.rotate(queries), self.rotate(keys)
        if layer in self.cache:
            keys, values = torch.cat([self.cache[layer][0], keys], 1), torch.cat([self.cache[layer][1], values], 1)
        self.cache[layer] = keys, values
        mixed = scaled_dot_product_attention(queries, keys, values, is_causal=self.length == 0, enable_gqa=True)
        return linear(mixed.transpose(0, 1).flatten(1), self.weights[f"{layer}.self_attn.o_proj"])

    def feed_forward(self, layer: str, rows: Tensor) -> Tensor:
        gate, up = (linear(rows, self.weights[f"{layer}.mlp.{name}_proj"]) for name in ("gate", "up"))
        return linear(silu(gate) * up, self.weights[f"{layer}.mlp.down_proj"])

    def next_token(self, tokens: list[int]) -> int:
        """It takes the whole prompt first, and then one token at a time."""
        weights, epsilon = self.weights, self.config["rms_norm_eps"]
        layers = [f"layers.{number}" for number in range(self.config["num_hidden_layers"])]
        first_norms = [weights[f"{layer}.input_layernorm"] for layer in layers] + [weights["norm"]]
        residual = weights["embed_tokens"][tokens]
        rows = rms_norm(residual, residual.shape[-1:], first_norms[0], epsilon)
        for layer, next_norm in zip(layers, first_norms[1:], strict=True):
            rows, residual = self.norm(self.attend(layer, rows), residual, weights[f"{layer}.post_attention_layernorm"], epsilon)
            rows, residual = self.norm(self.feed_forward(layer, rows), residual, next_norm, epsilon)
        self.length += len(tokens)
        # All ranks have the same bits, so they choose the same token without telling each other.
        return int(linear(rows[-1], weights.get("lm_head", weights["embed_tokens"])).argmax())

    @torch.inference_mode()
    def generate(self, prompt: list[int], count: int) -> list[int]:
        self.cache, self.length = {}, 0
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(self.next_token(tokens[self.length :]))
        return tokens[len(prompt) :]


def main() -> None:
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Continues a prompt greedily.")
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()

    comm, folder = tutti.Communicator.from_env(), Path(arguments.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(arguments.model, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors"]))
    device = torch.device("cuda", comm.rank % torch.cuda.device_count()) if torch.cuda.is_available() else torch.device("cpu")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not (prompt := tokenizer.encode(arguments.prompt).ids):
        sys.exit("the prompt is empty")
    tokens = Llama(comm, folder, device).generate(prompt, arguments.tokens)
    if comm.rank == 0:
        print(arguments.prompt + tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
