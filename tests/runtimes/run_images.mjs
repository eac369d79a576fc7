// run_images.mjs FOLDER INPUTS.json COUNT: print the greedy tokens after a prompt with images, as run_images.py does.
import fs from "node:fs";
import path from "node:path";
import { AutoModelForImageTextToText, Tensor, env, ones_like } from "@huggingface/transformers";

const [folder, given, count] = [process.argv[2], JSON.parse(fs.readFileSync(process.argv[3])), +process.argv[4]];
env.allowRemoteModels = false;
env.localModelPath = path.dirname(folder);
const model = await AutoModelForImageTextToText.from_pretrained(path.basename(folder));

const tensor = ({ type, data, shape }) => new Tensor(type, data.map(type === "int64" ? BigInt : Number), shape);
const inputs = Object.fromEntries(Object.entries(given).map(([name, array]) => [name, tensor(array)]));
const options = { attention_mask: ones_like(inputs.input_ids), min_new_tokens: count, max_new_tokens: count };
const tokens = await model.generate({ ...inputs, ...options });
console.log(JSON.stringify(tokens.tolist()[0].slice(inputs.input_ids.dims[1]).map(Number)));
