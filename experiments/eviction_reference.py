"""The perplexity of a Llama under each eviction policy, by a plain loop over transformers' layers.

python experiments/eviction_reference.py HuggingFaceTB/SmolLM2-135M excerpt.txt

It needs torch and transformers, and shares no code with attnlab. It reads the text's first 512
tokens, without a start token, and keeps 64 keys.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import rotate_half

TOKENS, BUDGET, SINKS = 512, 64, 4
POLICIES = "recent", "streaming", "h2o", "tova", "key_norm"


class Cache:
    """One layer's keys, before rotation and oldest first. Arrays lead with the key-value heads."""

    def __init__(self, policy: str) -> None:
        self.policy, self.arrays = policy, dict[str, torch.Tensor]()

    def add(self, **token: torch.Tensor) -> None:
        if self.arrays and self.arrays["keys"].shape[1] == BUDGET:
            is_kept = torch.arange(BUDGET) != self.evicted()[:, None]
            self.arrays = {
                name: x[is_kept].unflatten(0, (len(x), -1)) for name, x in self.arrays.items()
            }
        for name, x in token.items():
            self.arrays[name] = torch.cat([self.arrays.get(name, x[:, :0]), x], dim=1)

    def evicted(self) -> torch.Tensor:
        keys = self.arrays["keys"]
        if self.policy == "h2o":  # the new token completes the recent half
            return self.arrays["summed"][:, : BUDGET // 2 + 1].argmin(dim=1)
        if self.policy == "key_norm":
            return keys.norm(dim=-1).argmax(dim=1)
        if self.policy == "tova":
            return self.arrays["last"].mean(dim=0).argmin().expand(len(keys))
        return torch.full([len(keys)], SINKS if self.policy == "streaming" else 0)


def attend(
    attention: torch.nn.Module, rotary: torch.nn.Module, x: torch.Tensor, cache: Cache, now: int
) -> torch.Tensor:
    size = attention.head_dim
    key, value = (linear(x).view(-1, 1, size) for linear in (attention.k_proj, attention.v_proj))
    zeros = torch.zeros(len(key), 1)
    cache.add(keys=key, values=value, positions=zeros + now, summed=zeros, last=zeros)
    held = cache.arrays
    positions = held["positions"]
    if cache.policy == "streaming":
        positions = torch.arange(positions.shape[1]).expand_as(positions)
    cos, sin = rotary(x, positions)
    keys = held["keys"] * cos + rotate_half(held["keys"]) * sin
    queries = attention.q_proj(x).view(len(key), -1, size)
    queries = queries * cos[:, -1:] + rotate_half(queries) * sin[:, -1:]
    weights = (queries @ keys.mT * size**-0.5).softmax(dim=-1)
    held["last"] = weights.mean(dim=1)
    held["summed"] = held["summed"] + held["last"]
    return attention.o_proj((weights @ held["values"]).flatten())


@torch.no_grad()
def perplexity(model: torch.nn.Module, ids: torch.Tensor, policy: str) -> float:
    body, states = model.model, []
    caches = [Cache(policy) for _ in body.layers]
    for now, x in enumerate(body.embed_tokens(ids[:-1])):
        for layer, cache in zip(body.layers, caches, strict=True):
            x = x + attend(layer.self_attn, body.rotary_emb, layer.input_layernorm(x), cache, now)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        states.append(x)
    logits = model.lm_head(body.norm(torch.stack(states)))
    return torch.nn.functional.cross_entropy(logits, ids[1:]).exp().item()


def main() -> None:
    name, text_file = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = Path(text_file).read_text(encoding="utf-8")
    ids = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text)[:TOKENS])
    for policy in POLICIES:
        print(f"{policy}\t{perplexity(model, ids, policy):.2f}", flush=True)


if __name__ == "__main__":
    main()
