// run_transformers.mjs FOLDER PROMPTS COUNT: print the greedy tokens for each of a JSON list of prompts.
import path from "node:path";
import { AutoModelForCausalLM, Tensor, env } from "@huggingface/transformers";

const [folder, prompts, count] = [process.argv[2], JSON.parse(process.argv[3]), Number(process.argv[4])];
env.allowRemoteModels = false;
env.localModelPath = path.dirname(folder);
const model = await AutoModelForCausalLM.from_pretrained(path.basename(folder));
const row = (numbers) => new Tensor("int64", numbers.map(BigInt), [1, numbers.length]);
const generated = [];
for (const prompt of prompts) {
  const inputs = { input_ids: row(prompt), attention_mask: row(prompt.map(() => 1)) };
  const tokens = await model.generate({ ...inputs, do_sample: false, min_new_tokens: count, max_new_tokens: count });
  generated.push(tokens.tolist()[0].slice(prompt.length).map(Number));
}
console.log(JSON.stringify(generated));
