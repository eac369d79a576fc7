"""run_genai.py FOLDER PROMPTS COUNT [BEAMS]: print the best tokens for a JSON list of prompts, as one padded batch."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as og

folder, prompts, count = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
pad = json.loads(Path(folder, "genai_config.json").read_text())["model"]["pad_token_id"]
width = max(map(len, prompts))
model = og.Model(folder)
params = og.GeneratorParams(model)
params.set_search_options(max_length=width + count, min_length=width + count, batch_size=len(prompts))
params.set_search_options(num_beams=int(sys.argv[4]) if sys.argv[4:] else 1)
generator = og.Generator(model, params)
generator.append_tokens(np.array([prompt + [pad] * (width - len(prompt)) for prompt in prompts], np.int32))
while not generator.is_done():
    generator.generate_next_token()
print(json.dumps([generator.get_sequence(row)[width:].tolist() for row in range(len(prompts))]))
