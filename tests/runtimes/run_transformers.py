"""run_transformers.py optimum|torch MODEL PROMPTS COUNT [bind]: print the greedy tokens for a JSON list of prompts.

optimum gets them as one batch, padded on the left. PyTorch gets each alone, since it is the reference.
"""

import json
import sys

import torch

kind, name, prompts, count = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])
if kind == "optimum":
    from optimum.onnxruntime import ORTModelForCausalLM

    model, batches = ORTModelForCausalLM.from_pretrained(name, use_io_binding=bool(sys.argv[5:])), [prompts]
else:
    from transformers import AutoModelForCausalLM

    model, batches = AutoModelForCausalLM.from_pretrained(name).float(), [[prompt] for prompt in prompts]

generated = []
for batch in batches:
    width = max(map(len, batch))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch])
    tokens = model.generate(
        input_ids=ids, attention_mask=mask, do_sample=False, min_new_tokens=count, max_new_tokens=count
    )
    generated += tokens[:, width:].tolist()
print(json.dumps(generated))
