"""Generate text with GPT-2 and a static KV cache."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "openai-community/gpt2"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).to(device)

# Compile `forward`. `torch.compile(model).generate(...)` would call the original and compile nothing.
model.forward = torch.compile(model.forward, backend="stepwell", options={"fallback": "error"})

prompt = tokenizer("A stepwell is a well that", return_tensors="pt").to(device)
tokens = model.generate(**prompt, max_new_tokens=20, cache_implementation="static", disable_compile=True)
print(tokenizer.decode(tokens[0]))
