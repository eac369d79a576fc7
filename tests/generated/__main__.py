"""Hold the tool to the law for many generated decoders. The status is 1 if any broke it."""

import argparse
import sys
from collections import Counter

from generated.cases import FORMS, parse
from generated.law import judge
from generated.soak import draw_case, shrink


def main():
    parser = argparse.ArgumentParser(prog="python -m generated", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first decoder; each later one takes the next")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--form", choices=FORMS, action="append", help="draw only this form; repeatable")
    parser.add_argument("--replay", type=parse, action="append", metavar="CASE", help="a printed Case(...); repeatable")
    parser.add_argument("--shrink", action="store_true", help="drop the traits and flags that a failure does not need")
    parser.add_argument("--verbose", action="store_true", help="print the cases that keep the law too")
    asked = parser.parse_args()

    counts, seeds = {form: Counter() for form in FORMS}, range(asked.seed, asked.seed + asked.count)
    drawn = ((f"seed {seed}", draw_case(seed, asked.form or FORMS)) for seed in seeds)
    for origin, case in [("replayed", case) for case in asked.replay] if asked.replay else drawn:
        verdict = judge(case)
        counts[case.model.form]["failed" if verdict.failed else verdict.kind] += 1
        if verdict.failed and asked.shrink:
            case, verdict = shrink(case, verdict)
        if verdict.failed or asked.verbose or asked.replay:
            print(f"{origin}, {verdict.kind}: {' '.join(verdict.detail.split())[:400]}\n    {case}", flush=True)

    for form, count in counts.items():
        print(f"{form:8}", *(f"{count[kind]:5} {kind}" for kind in ("right", "refused", "failed")))
    return any(count["failed"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
