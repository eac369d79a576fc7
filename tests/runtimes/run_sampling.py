"""run_sampling.py: print the probabilities that transformers gives the logits, text and settings on its input."""

import json
import sys

import torch
import transformers

PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def probabilities(logits, text, settings):
    scores = torch.tensor([logits])
    for name, processor in PROCESSORS.items():
        if name in settings:
            scores = processor(settings[name])(torch.tensor([text]), scores)
    return scores.softmax(-1)[0].tolist()


print(json.dumps([probabilities(*case) for case in json.load(sys.stdin)]))
