"""run_pair.py genai|optimum FOLDER INPUTS.npz COUNT: print an encoder-decoder's greedy tokens, as one padded batch.

The file has the encoder's inputs, and in `start` each row's first tokens. The end of text is suppressed.
"""

import json
import sys

import numpy as np

runtime, folder, inputs, count = sys.argv[1], sys.argv[2], dict(np.load(sys.argv[3])), int(sys.argv[4])
start = inputs.pop("start")
length = start.shape[1] + count
if runtime == "genai":
    import onnxruntime_genai as og

    model = og.Model(folder)
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=length, min_length=length, batch_size=len(start))
    generator, tensors = og.Generator(model, params), og.NamedTensors()
    arrays = {"audio_features": inputs["input_features"], "input_ids": start.astype(np.int32)}
    for name, array in arrays.items():
        tensors[name] = array
    generator.set_inputs(tensors)
    while not generator.is_done():
        generator.generate_next_token()
    tokens = [generator.get_sequence(row).tolist() for row in range(len(start))]
else:
    import torch
    from optimum.onnxruntime import ORTModelForSeq2SeqLM, ORTModelForSpeechSeq2Seq
    from transformers import GenerationMixin

    kind = ORTModelForSpeechSeq2Seq if "input_features" in inputs else ORTModelForSeq2SeqLM
    given = {name: torch.tensor(array) for name, array in {**inputs, "decoder_input_ids": start}.items()}
    # Whisper's own `generate` would choose a language and a task.
    tokens, bound = (
        GenerationMixin.generate(model, **given, min_new_tokens=count, max_new_tokens=count).tolist()
        for model in (kind.from_pretrained(folder, use_io_binding=binds) for binds in (False, True))
    )
    assert bound == tokens, f"with IO binding, its default on CUDA, the tokens are {bound}"
print(json.dumps(tokens))
