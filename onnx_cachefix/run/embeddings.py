"""The graph that makes embeddings of token ids, for a decoder that takes those."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnx_cachefix.graph.build import op
from onnx_cachefix.graph.nodes import attribute, kind, made_by, operand, operands, upstream
from onnx_cachefix.graph.paths import largest_constant, reached
from onnx_cachefix.graph.read import Model
from onnx_cachefix.graph.region import Region
from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.graph.values import constant, declared_shape
from onnx_cachefix.operators.table import GATHERS

# From token ids, [rows, tokens], to their embeddings in float32.
LookUp = Callable[[Array], Array]


@dataclass(frozen=True)
class Embeddings:
    """Its model takes token ids, and perhaps then the features of images, which replace the tokens of one id."""

    model: Model

    @property
    def ids(self) -> ir.Value:
        return self.model.inputs[0]

    @property
    def features(self) -> ir.Value | None:
        return self.model.inputs[1] if len(self.model.inputs) > 1 else None

    @cached_property
    def vocabulary(self) -> int:
        """The number of ids that each of its tables has a row for. Without a table it is 0."""
        lengths = []
        for node in self._lookups:
            table = operand(node, 0)
            shape = declared_shape(table) or declared_shape(largest_constant(table))
            lengths += [size for size in shape[attribute(node, "axis", 0) :][:1] if isinstance(size, int)]
        return min((length for length in lengths if length > 2), default=0)

    @property
    def compared_ids(self) -> list[int]:
        """The ids that it looks for among the tokens. If it takes features, one of them stands for those."""
        compared = (node for node in self._nodes if kind(node) == "Equal" and node.outputs[0] in self._of_ids)
        found = (constant(value) for node in compared for value in operands(node))
        return [int(each.item()) for each in found if each is not None and each.size == 1]

    @cached_property
    def of_text(self) -> ir.Value:
        """The embeddings before any features are put among them."""
        value = self.model.outputs[0]
        if self.features is None:
            return value
        mixed, looked_up = reached(self._nodes, [self.features]), self._computed_from(made_by(self._lookups))
        while value in mixed and (node := value.producer()) is not None:
            value = next((each for each in operands(node) if each in looked_up), self.features)
        return op("Reshape", value, op("Concat", op("Shape", self.ids), [-1], axis=0))

    def look_up(self) -> LookUp:
        """Return a function for one thread. It runs on the CPU, and reads only the rows that it needs."""
        region = Region([self.ids], [self.of_text], self.model.opsets, whole_model=True, threads=1)
        return lambda ids: region(ids)[0]

    def inputs_for(self, ids: Array, features: Array) -> list[Array]:
        """Return the whole graph's inputs. `features` has a row for each token that stands for one."""
        if self.features is None:
            return [ids]
        return [ids, features[None] if len(declared_shape(self.features)) == 3 else features]

    @cached_property
    def _nodes(self) -> list[ir.Node]:
        return upstream(self.model.outputs)

    @cached_property
    def _of_ids(self) -> set[ir.Value]:
        return self._computed_from([self.ids])

    @cached_property
    def _lookups(self) -> list[ir.Node]:
        varying, gathers = reached(self._nodes, self.model.inputs), (n for n in self._nodes if kind(n) in GATHERS)
        return [node for node in gathers if operand(node, 1) in self._of_ids and operand(node, 0) not in varying]

    def _computed_from(self, sources: Iterable[ir.Value]) -> set[ir.Value]:
        return reached(self._nodes, sources, lambda node: kind(node) not in ("Shape", "Size"))
