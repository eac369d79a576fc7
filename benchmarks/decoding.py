"""What `Chat` gains by drafts, and what `Decoder` adds to a bare session."""

import argparse
import statistics
from pathlib import Path

import peers
from timing import THREADS, Times, Work, bind, ratio, take_turns

import onnx_cachefix

NEW_TOKENS, ROUNDS, STEPS = 96, 3, 300
ARTICLE = (
    "The town council met on Tuesday to discuss the old railway bridge, which has been closed since a storm damaged it "
    "in March. Engineers told the council that repairs would cost two million pounds and take eighteen months. "
    "Residents of the east bank said that the detour adds forty minutes to their journey, and shop owners reported "
    "that their sales have fallen by a third. The council agreed to run a free ferry until the bridge opens again."
)
LETTER = (
    "hi, i ordered a desk lamp on the 3rd of May and it still hasnt come. the tracking page says it was delivered but "
    "there was nothing at my door and my neighbours havent seen it. can you send another one or give me my money back"
)
CODE = """def summarise(values):
    total = 0
    for value in values:
        total += value
    mean = total / len(values)
    spread = max(values) - min(values)
    return {"total": total, "mean": mean, "spread": spread}
"""
# Written before anything was timed, and not changed since.
PROMPTS = {
    "summarising or rewriting": (f"Summarise this text.\n\n{ARTICLE}", f"Rewrite this message politely.\n\n{LETTER}"),
    "editing code": (
        f"Rename `values` to `numbers` in this function.\n\n{CODE}",
        f"Change this function so that it returns None for an empty list.\n\n{CODE}",
    ),
    "open chat": ("Why is the sky blue?", "Tell me a story about a lighthouse keeper."),
}


def drafts(path: Path, model: str) -> None:
    chat = onnx_cachefix.Chat(path, model, provider="cpu", threads=THREADS)
    print("| task | tokens/s with drafts | without | speed-up | equal answers |\n| --- | --- | --- | --- | --- |")
    for task, prompts in PROMPTS.items():
        seconds: Times = {"with": [], "without": []}
        answers: dict[str, list[list[int]]] = {}
        for turn in range(ROUNDS):
            for name in sorted(seconds, reverse=bool(turn % 2)):
                found = []
                for prompt in prompts:
                    speculate = None if name == "with" else False
                    found.append(chat.ask([{"role": "user", "content": prompt}], NEW_TOKENS, speculate=speculate))
                    list(found[-1])
                answers[name] = [each.tokens for each in found]
                spent = sum((len(each.tokens) - 1) / (each.tokens_per_second or 1) for each in found)
                seconds[name].append(spent / sum(len(each.tokens) - 1 for each in found))
        speeds = " | ".join(f"{1 / statistics.median(each):.0f}" for each in seconds.values())
        equal = sum(map(list.__eq__, *answers.values()))
        print(
            f"| {task} | {speeds} | {ratio(seconds, 'without', 'with'):.2f} | {equal} of {len(prompts)} |", flush=True
        )


def overhead(path: Path) -> None:
    """All three share one session, since where a load puts the weights moves its time by some 3%."""
    decoder = onnx_cachefix.Decoder(path, provider="cpu", threads=THREADS, cache_length=STEPS + 64)
    prompt, count = list(range(100, 132)), STEPS + 2
    greedy = decoder.fork().generate(prompt, count)
    sampled = decoder.fork().generate(prompt, count, temperature=0.8, top_p=0.9, seed=0)
    session = decoder._history.engine._session  # type: ignore[attr-defined]
    bare = bind(session, Work(position=len(prompt) + STEPS // 2, cache=decoder.capacity))
    times = take_turns({"bare": bare, "greedy": greedy.__next__, "top-p": sampled.__next__}, STEPS)
    print("\n| int4 token | ms | ratio |\n| --- | --- | --- |")
    for name, peer in (("bare", "bare"), ("greedy", "bare"), ("top-p", "greedy")):
        milliseconds = 1000 * statistics.median(times[name])
        print(f"| {name}, against {peer} | {milliseconds:.1f} | {ratio(times, name, peer):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=peers.MODEL, help="its id on Hugging Face")
    model = parser.parse_args().model
    prefix = f"{peers.short_name(model)}-decoding"
    source, fused = peers.pretrained(model, "tf5.27"), {"target": "onnxruntime"}
    wide = peers.fixed(source, f"{prefix}.onnx", **fused)
    packed = peers.fixed(source, f"{prefix}-int4.onnx", quantize="int4", last_token_logits=True, **fused)
    peers.settle()
    drafts(wide, model)
    overhead(packed)


if __name__ == "__main__":
    main()
