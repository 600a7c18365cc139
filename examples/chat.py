"""Chat with SmolLM2, whose weights are quantised to int8 by a few lines of plain PyTorch.

Each argument is one message: python examples/chat.py "What is the capital of France?" "And of Italy?"
"""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Int8Linear(nn.Module):
    """Stepwell decodes the weight inside the product's kernel, so only its bytes are ever read."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self.scale = nn.Buffer(weight.abs().amax(1) / 127)
        self.weight = nn.Buffer(
            (weight.float() / self.scale[:, None]).round().clamp(-127, 127).to(torch.int8)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
for name, module in list(model.model.named_modules()):
    if isinstance(module, nn.Linear):
        model.model.set_submodule(name, Int8Linear(module))
model.forward = torch.compile(model.forward, backend="stepwell", options={"fallback": "error"})

chat = []
for message in sys.argv[1:] or ["What is the capital of France?"]:
    chat.append({"role": "user", "content": message})
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    tokens = model.generate(**prompt, max_new_tokens=60, cache_implementation="static", disable_compile=True)
    reply = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    chat.append({"role": "assistant", "content": reply})
    print(f"> {message}\n{reply}")
