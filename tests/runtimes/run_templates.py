"""run_templates.py MESSAGES FOLDER...: print the token ids that transformers gives the messages in each folder."""

import json
import sys

from transformers import AutoTokenizer

messages, folders = json.loads(sys.argv[1]), sys.argv[2:]
options = {"add_generation_prompt": True, "return_dict": False}
print(json.dumps([AutoTokenizer.from_pretrained(each).apply_chat_template(messages, **options) for each in folders]))
