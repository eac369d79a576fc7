// run_pair.mjs FOLDER INPUTS.json COUNT: print an encoder-decoder's greedy tokens, as run_pair.py does.
import fs from "node:fs";
import path from "node:path";
import { AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, PreTrainedModel, Tensor, env } from "@huggingface/transformers";

const [folder, { start, ...inputs }, count] = [process.argv[2], JSON.parse(fs.readFileSync(process.argv[3])), +process.argv[4]];
env.allowRemoteModels = false;
env.localModelPath = path.dirname(folder);
const isAudio = "input_features" in inputs;
const model = await (isAudio ? AutoModelForSpeechSeq2Seq : AutoModelForSeq2SeqLM).from_pretrained(path.basename(folder));

const shapeOf = (array) => (Array.isArray(array) ? [array.length, ...shapeOf(array[0])] : []);
const tensor = (array) =>
  new Tensor(isAudio ? "float32" : "int64", array.flat(2).map(isAudio ? Number : BigInt), shapeOf(array));
const given = Object.fromEntries(Object.entries(inputs).map(([name, array]) => [name, tensor(array)]));
// Whisper's own `generate` would choose a language and a task.
const options = { ...given, decoder_input_ids: start, min_new_tokens: count, max_new_tokens: count };
const tokens = await PreTrainedModel.prototype.generate.call(model, options);
console.log(JSON.stringify(tokens.tolist().map((row) => row.map(Number))));
