"""run_images.py FOLDER INPUTS.npz COUNT: print genai's greedy tokens after a prompt with images, never the end."""

import json
import sys

import numpy as np
import onnxruntime_genai as og

folder, inputs, count = sys.argv[1], dict(np.load(sys.argv[2])), int(sys.argv[3])
inputs["input_ids"], start = inputs["input_ids"].astype(np.int32), inputs["input_ids"].shape[1]
model = og.Model(folder)
params = og.GeneratorParams(model)
params.set_search_options(max_length=start + count, min_length=start + count)
generator, tensors = og.Generator(model, params), og.NamedTensors()
for name, array in inputs.items():
    tensors[name] = array
generator.set_inputs(tensors)
while not generator.is_done():
    generator.generate_next_token()
print(json.dumps(generator.get_sequence(0)[start:].tolist()))
