"""Shrink a step made for several rows or tokens to one token of one row, and a context to one element.

Such an axis is longer than 1, so it can be followed from the inputs. It is tracked as a stride in the flattened tensor,
which a Reshape leaves alone, and is never recognised by its size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_cachefix.graph import build
from onnx_cachefix.graph.nodes import PLACEHOLDER, Unsupported, attribute, kind, operand, operands
from onnx_cachefix.graph.paths import before_reshapes, is_reshape
from onnx_cachefix.graph.shapes import InvalidNode, Shapes
from onnx_cachefix.graph.tensors import END, Array
from onnx_cachefix.graph.values import Dims, constant, dims, dtype, require_static, size
from onnx_cachefix.operators.axes import axes_with
from onnx_cachefix.operators.derive import derive
from onnx_cachefix.operators.follow import Place, picks_last, place_at
from onnx_cachefix.operators.formulas import Formulas, Underived
from onnx_cachefix.operators.reduction import slides_densely
from onnx_cachefix.operators.table import operator
from onnx_cachefix.step.function import Dependence, Kind, Step
from onnx_cachefix.step.inputs import BATCH, SEQUENCE
from onnx_cachefix.step.ops.attention import CrossAttend
from onnx_cachefix.step.ops.op import placed
from onnx_cachefix.step.positions import read_each_position, symbolic_positions


def shrink(step: Step, watched: Sequence[ir.Value]) -> tuple[Step, dict[ir.Value, Array]]:
    """The one-token step, and for each watched value the flat indices of each token: [rows, tokens, elements]."""
    owned = {value: np.arange(size(value))[None, None] for value in watched}
    current = {value: value for value in watched}
    if step.count > 1:
        step = read_each_position(step)
    for dimension, length in ((SEQUENCE, step.count), (BATCH, step.rows)):
        if length == 1:
            continue
        axes = {each.value: each.axis(dimension) for each in step.inputs if each.extent(dimension) == length}
        if dimension == SEQUENCE:
            shrinker: _Shrinker = _TokenShrinker(step, axes, length)
        else:
            shrinker = _Shrinker(step, axes | {state.past: 0 for state in step.states}, length)
        step = shrinker.run()
        shrinker.require_outputs_along(axis=1 if dimension == SEQUENCE else 0)
        step = replace(step, last_token_outputs=step.last_token_outputs | shrinker.picked_outputs())
        for value, indices in owned.items():
            split = indices.reshape(indices.shape[1], -1, length, shrinker.stride(current[value]))
            split = split.transpose((0, 2, 1, 3) if dimension == SEQUENCE else (2, 0, 1, 3))
            owned[value] = split.reshape(*split.shape[:2], -1)
            current[value] = shrinker.copies[current[value]]
    return step, owned


def shrink_context(step: Step, attended: Sequence[ir.Value]) -> Step:
    """The step with one element in each of the `attended` inputs. Only cross-attention may read more than one."""
    lengths = {dims(value)[1] for value in attended}
    if len(lengths) > 1 or 1 in lengths:
        raise Unsupported(None, "the contexts differ in length, or were exported with one element")
    shrinker = _Shrinker(step, dict.fromkeys(attended, 1), lengths.pop())
    shrunk = shrinker.run()
    if along := [value for value in step.outputs if value in shrinker.places]:
        raise Unsupported(None, f"the output '{along[0].name}' has the context's length")
    if any((dims(operand(node, 1))[-1], dims(operand(node, 2))[-2]) != (1, 1) for node in placed(shrunk, CrossAttend)):
        raise Unsupported(None, "cross-attention does not run over the elements of its context alone")
    return shrunk


def shrink_slots(step: Step, axes: Mapping[ir.Value, int], length: int) -> tuple[Step, list[int]]:
    """For a step whose arguments have `length` slots along `axes`: the step for one slot, and its outputs' axes."""
    shrinker = _Shrinker(step, axes, length)
    shrunk = shrinker.run()
    places = [shrinker.places.get(value) for value in step.outputs]
    for value, place in zip(step.outputs, places, strict=True):
        if place is None or dims(value)[place.axis] != length:
            raise Unsupported(value.producer(), "does not give a result of its own for each slot")
    return shrunk, [place.axis for place in places if place is not None]


class _Shrinker:
    """Shrinks one axis of some inputs to 1."""

    # The axis of a cell's input along which it can be shrunk, and the axes of its outputs that shrink then.
    cell_axes: tuple[int, ...] = (1, 2, 1, 1)

    def __init__(self, step: Step, axes: Mapping[ir.Value, int | None], length: int) -> None:
        self.step, self.length = step, length
        self.cells = {state.write for state in step.states if state.is_cell}
        self.dependence, self.shapes = Dependence.of(step), Shapes(step.opsets)
        self.places = {value: Place(axis) for value, axis in axes.items() if axis is not None}
        self.copies = {value: build.variable(dtype(value), self._shrunk(value), value.name) for value in self.places}
        # What is computed from the last token alone.
        self.picked: set[ir.Value] = set()

    def run(self) -> Step:
        for node in self.step.nodes():
            inputs = operands(node)
            is_picked = not self.picked.isdisjoint(inputs)
            if any(value in self.places for value in inputs):
                if is_picked:
                    raise _mixes(node)
                self._shrink(node)
            elif any(value in self.copies for value in inputs):
                self.copies.update(build.clone([node], {value: self._copy(value) for value in inputs}))
                self.picked.update(node.outputs if is_picked else ())
        outputs = tuple(self.shapes.op("Identity", self._copy(value)) for value in self.step.outputs)
        for new, old in zip(outputs, self.step.outputs, strict=True):
            new.name = old.name
        return replace(self.step.on(self.copies), outputs=outputs)

    def require_outputs_along(self, axis: int) -> None:
        for value in (value for value in self.step.outputs if value not in self.picked):
            if not self._is_along(value, axis):
                raise Unsupported(None, f"the output '{value.name}' does not begin with the rows and the tokens")

    def picked_outputs(self) -> frozenset[int]:
        return frozenset(index for index, value in enumerate(self.step.outputs) if value in self.picked)

    def stride(self, value: ir.Value) -> int:
        if value not in self.places:
            raise Unsupported(value.producer(), "is the same for every row or token")
        return self.places[value].stride(dims(value))

    def _copy(self, value: ir.Value) -> ir.Value:
        return self.copies.get(value, value)

    def _shrunk(self, value: ir.Value) -> Dims:
        return tuple(n // self.length if i == self.places[value].axis else n for i, n in enumerate(dims(value)))

    def _place_at(self, node: ir.Node, stride: int) -> None:
        if (place := place_at(dims(node.outputs[0]), stride, self.length)) is None:
            raise _mixes(node)
        self.places[node.outputs[0]] = place

    def _shrink(self, node: ir.Node) -> None:
        source, result = operand(node, 0), node.outputs[0]
        if node.domain != PLACEHOLDER and node not in self.cells and operator(node).vmap is None:
            raise Unsupported(node, "has no rule for other numbers of rows and tokens")
        require_static(node, [*operands(node), result])
        if is_reshape(node):
            self._place_at(node, self.stride(source))
            self.copies[result] = build.reshape(self._copy(source), self._shrunk(result))
        elif node.domain == PLACEHOLDER:
            # Attention has an output for each query, however many keys it has.
            if source in self.places:
                self._place_at(node, self.stride(source) * size(result) // size(source))
            copy = build.like(node, *map(self._copy, operands(node)))[0]
            self.copies[result] = build.typed(
                copy, dtype(result), self._shrunk(result) if result in self.places else dims(result)
            )
        elif node in self.cells:
            self._shrink_cell(node)
        elif kind(node) == "Expand":
            place = self.places[source]
            self.places[result] = Place(place.axis + len(dims(result)) - len(dims(source)), place.inner)
            self.copies[result] = self.shapes.op("Expand", self._copy(source), self._shrunk(result))
        elif kind(node) == "Gather" and (picks := self._own_picks(node)) is not None:
            self.copies[result] = self.shapes.op("Gather", self._copy(source), picks, axis=attribute(node, "axis", 0))
        else:
            self._shrink_by_inference(node)

    def _is_along(self, value: ir.Value, axis: int) -> bool:
        return self.places.get(value) == Place(axis) and dims(value)[axis] == self.length

    def _again(self, node: ir.Node, *inputs: build.Operand) -> None:
        """Copy the node onto `inputs`, or else onto the copies of its own."""
        outputs = build.like(node, *(inputs or (value and self._copy(value) for value in node.inputs)))
        copy = outputs[0].producer()
        assert copy is not None
        try:
            self.shapes.infer(copy)
        except InvalidNode as error:
            raise _mixes(node) from error
        self.copies.update(zip(node.outputs, outputs, strict=True))

    def _shrink_cell(self, node: ir.Node) -> None:
        axis, *results = self.cell_axes
        if not self._is_along(operand(node, 0), axis) or any(value in self.places for value in node.inputs[1:4]):
            raise _mixes(node)
        self._again(node)
        self.places.update((value, Place(axis)) for value, axis in zip(node.outputs, results, strict=False))
        self.picked.update(node.outputs[len(results) :])

    def _own_picks(self, node: ir.Node) -> Array | None:
        """The indices for one token, if a Gather repeats each token's row, as experts are fed with [0, 0, 1, 1]."""
        source, indices = operand(node, 0), constant(node.inputs[1])
        axis = attribute(node, "axis", 0) % len(dims(source))
        if indices is None or indices.ndim != 1 or self.places.get(source) != Place(axis):
            return None
        repeats = indices.size // self.length
        if dims(source)[axis] != self.length or not np.array_equal(indices, np.repeat(range(self.length), repeats)):
            return None
        self.places[node.outputs[0]] = Place(axis, repeats)
        return indices[:repeats]

    def _shrink_by_inference(self, node: ir.Node) -> None:
        """Give the unchanged node shrunk inputs. The axis of its output that shrinks in step holds the tokens."""
        relation = operator(node).axes(node)
        placed = {index: self.places[value] for index, value in enumerate(node.inputs) if value in self.places}
        lined_up = {(*relation.inputs[index][place.axis], place.inner) for index, place in placed.items()}
        if len(lined_up) > 1 or not all(relation.is_alike(index, place.axis) for index, place in placed.items()):
            raise _mixes(node)
        *factors, inner = lined_up.pop()
        spanning = (axes_with(term, factors) for term in relation.inputs)
        fitted = zip(node.inputs, spanning, strict=True)
        self._again(node, *(value and self._fitted(node, value, axes, inner) for value, axes in fitted))
        for old, new in ((value, self.copies[value]) for value in node.outputs):
            if old.name == "" or (kind(node) == "DynamicQuantizeLinear" and old is not node.outputs[0]):
                continue
            require_static(node, [old, new])
            changed = [axis for axis, (a, b) in enumerate(zip(dims(old), dims(new), strict=True)) if a != b]
            if len(changed) != 1 or dims(old)[changed[0]] != dims(new)[changed[0]] * self.length:
                raise _mixes(node)
            self.places[old] = Place(changed[0], inner)

    def _fitted(self, node: ir.Node, value: ir.Value, axes: Sequence[int], inner: int) -> ir.Value:
        """Return an input for one token. One that is not made of tokens may span their axis all the same, at `axes`."""
        if value in self.places or not axes:
            return self._copy(value)
        (axis,) = axes
        slots = np.arange(dims(value)[axis]).reshape(-1, self.length, inner)
        if self.dependence.is_data(value) or value in self.dependence.state:
            raise _mixes(node)
        if not self.dependence.varies(value):
            return build.literal(
                self._alike(node, self.step.region([value])(*self.step.controls_at(0))[0], slots, axis), dtype(value)
            )
        formulas = Formulas(self.step.opsets)
        try:
            found = derive(formulas, value, symbolic_positions(self.step, formulas, formulas.whole("start")))
        except Underived:
            raise _mixes(node) from None
        self._alike(node, found.numbers, slots, axis)
        return self.shapes.op("Gather", self._copy(value), slots[:, 0].ravel(), axis=axis - len(dims(value)))

    def _alike(self, node: ir.Node, array: Array, slots: Array, axis: int) -> Array:
        """Return the first token's part of an array. Raises unless each token's is the same."""
        first, *others = (np.take(array, slots[:, token].ravel(), axis) for token in range(self.length))
        if not all(np.array_equal(first, other) for other in others):
            raise _mixes(node)
        return first


class _TokenShrinker(_Shrinker):
    """Along the tokens, the last one may be picked, and a history or a cell may carry one to the next."""

    cell_axes = (0, 0)

    def run(self) -> Step:
        for state in (state for state in self.step.states if state.kind is not Kind.HISTORY and not state.is_cell):
            raise Unsupported(state.write, "updates a state for several tokens at once")
        # Each value that is a history with the call's tokens after it.
        self.windows = {state.written: state for state in self.step.states_of(Kind.HISTORY)}
        shrunk = super().run()
        for state in (state for state in self.step.states if state.write.outputs[0] not in self.places):
            raise Unsupported(state.write, "updates a state once in a call, and not for each token")
        return shrunk

    def _shrink(self, node: ir.Node) -> None:
        source, result = operand(node, 0), node.outputs[0]
        if result in self.windows:
            if not self._is_along(operand(node, 1), 2):
                raise _mixes(node)
            self._again(node)
            self.places[result] = Place(2)
        elif not self.windows.keys().isdisjoint(operands(node)):
            self._shrink_window_reader(node)
        elif self._picks_last_token(node):
            self.copies[result] = build.reshape(self._copy(source), dims(result))
            self.picked.add(result)
        else:
            super()._shrink(node)

    def _shrink_window_reader(self, node: ir.Node) -> None:
        """A convolution with one result for each token sees that token, and as many before it as the history holds."""
        source, result = operand(node, 0), node.outputs[0]
        if any(value in self.places for value in operands(node)[1:]):
            raise _mixes(node)
        if kind(node) == "Slice" and result is before_reshapes(self.windows[source].next):
            self.copies[result] = self.shapes.op("Slice", self._copy(source), [1], [END], [2])
            return
        if kind(node) in ("Cast", "Identity"):
            self.windows[result] = self.windows[source]
        elif kind(node) != "Conv" or not slides_densely(node) or dims(result)[2] != self.length:
            raise Unsupported(node, "does not make one result for each token from its history")
        self._again(node)
        self.places[result] = Place(2)

    def _picks_last_token(self, node: ir.Node) -> bool:
        source = operand(node, 0)
        if kind(node) not in ("Gather", "Slice") or source not in self.places or source not in self.dependence.token:
            return False
        require_static(node, [*operands(node), node.outputs[0]])
        axis = self.places[source].axis
        return dims(source)[axis] == self.length and picks_last(node, axis)


def _mixes(node: ir.Node) -> Unsupported:
    return Unsupported(node, "does not treat each exported row and token alike")
