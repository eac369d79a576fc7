// The greedy tokens for each prompt, from transformers.js under Node or in a browser.
export async function greedy({ AutoModelForCausalLM, Tensor }, name, prompts, count) {
  const model = await AutoModelForCausalLM.from_pretrained(name);
  const row = (numbers) => new Tensor("int64", numbers.map(BigInt), [1, numbers.length]);
  const generated = [];
  for (const prompt of prompts) {
    const inputs = { input_ids: row(prompt), attention_mask: row(prompt.map(() => 1)) };
    const tokens = await model.generate({ ...inputs, do_sample: false, min_new_tokens: count, max_new_tokens: count });
    generated.push(tokens.tolist()[0].slice(prompt.length).map(Number));
  }
  return generated;
}
