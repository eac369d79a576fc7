"""run_chat.py MODEL COUNT SYSTEM TURN...: print PyTorch's prompt and greedy answer for each turn, as token ids."""

import json
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

name, count, system, *turns = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(name).float(), AutoTokenizer.from_pretrained(name)
messages, results = [{"role": "system", "content": system}], []
for turn in turns:
    messages.append({"role": "user", "content": turn})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=int(count))[0, len(prompt) :].tolist()
    answer = [token for token in tokens if token != tokenizer.eos_token_id]
    messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
    results.append([prompt, answer])
print(json.dumps(results))
