"""Decode greedily inside one compiled call: `python greedy_decoding.py "Once upon a time" [MODEL]`.

The loop counts to a fixed limit, so the host queues every token's kernels and never waits for the GPU.
"""

import sys

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


def attend(attention, x, rotations, positions, visible, cache):
    """transformers' own keeps its cache in an object, and a loop's state must be tensors."""
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (each(x).unflatten(2, (-1, attention.head_dim)).transpose(1, 2) for each in projections)
    q, k = apply_rotary_pos_emb(q, k, *rotations)
    cache = cache or [k.new_zeros(*k.shape[:2], visible.shape[1], k.shape[3]) for _ in "kv"]
    cache = [old.index_copy(2, positions, new) for old, new in zip(cache, (k, v), strict=True)]
    heads = F.scaled_dot_product_attention(q, *cache, visible, enable_gqa=True)
    return attention.o_proj(heads.transpose(1, 2).flatten(2)), cache


def decode(model, prompt, count):
    """The next `count` tokens, for a model that is built as Llama is."""
    body, start = model.model, prompt.shape[1]
    every = torch.arange(start + count, device=prompt.device)

    def predict(tokens, positions, cached):
        x, visible, updated = body.embed_tokens(tokens), every <= positions[:, None], []
        rotations = body.rotary_emb(x, positions[None])
        for n, layer in enumerate(body.layers):
            normed, cache = layer.input_layernorm(x), cached[2 * n : 2 * n + 2]
            attended, cache = attend(layer.self_attn, normed, rotations, positions, visible, cache)
            x, updated = x + attended, updated + cache
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return model.lm_head(body.norm(x[:, -1:])).argmax(-1), updated

    def step(n, token, tokens, *cached):
        token, cached = predict(token, (start + n - 1)[None], cached)
        return n + 1, token, tokens.index_copy(1, n[None], token), *cached

    token, cached = predict(prompt, every[:start], ())
    state = every.new_ones(()), token, token.repeat(1, count), *cached
    return torch.while_loop(lambda n, *_: n < count, step, state)[2]


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    name = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name).to(device),
    )
    prompt = tokenizer(sys.argv[1], return_tensors="pt").input_ids.to(device)
    compiled = torch.compile(decode, backend="stepwell", fullgraph=True, options={"fallback": "error"})
    with torch.no_grad():
        text = tokenizer.decode(compiled(model, prompt, 64)[0])
    print(sys.argv[1] + text.partition(tokenizer.eos_token)[0])
