"""Translate with T5."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google-t5/t5-small"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME).to(device)

# `generate` calls the encoder once, on its own, and then the model's `forward` for each token.
for module in (model.encoder, model):
    module.forward = torch.compile(module.forward, backend="stepwell", options={"fallback": "error"})

prompt = tokenizer("translate English to German: The well is deep.", return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0], skip_special_tokens=True))
