"""Decide each dimension: free, pinned by the user, or bound to its exported size for a reason."""

from collections.abc import Mapping
from dataclasses import dataclass

from onnx_cachefix.errors import UnfixableError
from onnx_cachefix.options import Options, flag
from onnx_cachefix.program import Bound


@dataclass(frozen=True)
class Sizes:
    """Each is an integer, or the dimension's name where it is free."""

    batch: int | str
    sequence: int | str
    cache: int | str
    # Why some are not free.
    warnings: tuple[str, ...]

    @property
    def pinned_cache(self) -> int | None:
        return self.cache if isinstance(self.cache, int) else None


def decide(options: Options, bounds: Mapping[str, Bound]) -> Sizes:
    sizes: list[int | str] = []
    stuck: dict[str, list[str]] = {}
    for name, pin in options.pins.items():
        bound = bounds.get(name)
        if bound is not None and pin is None:
            stuck.setdefault(bound.reason, []).append(f"{name} stays {bound.size}")
        elif bound is not None and pin is not None and (pin > bound.size if bound.at_most else pin != bound.size):
            raise UnfixableError(f"{name} cannot be {pin}: {bound.reason}. Use {flag(name)} {bound.size}.")
        sizes.append(pin or (name if bound is None else bound.size))
    warnings = tuple(f"{', '.join(facts)}: {reason}" for reason, facts in stuck.items())
    batch, sequence, cache = sizes
    if isinstance(sequence, int) and isinstance(cache, int) and sequence > cache:
        raise UnfixableError(f"A call of {sequence} tokens does not fit a cache of {cache}. Pin other sizes.")
    return Sizes(batch, sequence, cache, warnings)
