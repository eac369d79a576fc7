// run_transformers.mjs FOLDER PROMPTS COUNT: print the greedy tokens for each of a JSON list of prompts.
import path from "node:path";
import * as transformers from "@huggingface/transformers";
import { greedy } from "./generate.mjs";

const [folder, prompts, count] = [process.argv[2], JSON.parse(process.argv[3]), Number(process.argv[4])];
transformers.env.allowRemoteModels = false;
transformers.env.localModelPath = path.dirname(folder);
console.log(JSON.stringify(await greedy(transformers, path.basename(folder), prompts, count)));
