"""A conversation's tokens, and the states that are kept in step with them."""

import copy
from collections.abc import Collection, Generator, Mapping

import numpy as np

from onnx_cachefix.graph.tensors import Array
from onnx_cachefix.run.backends import Backend
from onnx_cachefix.run.bundle import Bundle
from onnx_cachefix.run.drafts import Drafter
from onnx_cachefix.run.engines import Engine
from onnx_cachefix.run.feeder import Feeder
from onnx_cachefix.run.sampling import Sampling
from onnx_cachefix.run.spans import Span, Text, joined_from

Context = Mapping[str, Array]


class History:
    """The states may lag behind the tokens, or be lost, and catch up when an output is wanted."""

    _spans: list[Span]
    _feeder: Feeder
    # The position up to which the states are filled: with the spans, and past them with a draft. None if unknown.
    _held: int | None
    # The first output for the last token, if it is known.
    _output: Array | None

    def __init__(
        self, fixed: Bundle, engine: Engine, backend: Backend, capacity: int, rows: int, context: Context | None
    ) -> None:
        self._fixed, self.engine, self._backend, self._capacity, self._rows = fixed, engine, backend, capacity, rows
        self.clear(context)

    @property
    def end(self) -> int:
        return self._spans[-1].end if self._spans else 0

    @property
    def tokens(self) -> list[int]:
        return [token for span in self._spans if span.tokens.ndim == 2 for token in span.tokens[0].tolist()]

    def clear(self, context: Context | None) -> None:
        self._spans, self._context = [], context
        self._start_again()

    def fork(self) -> "History":
        other = copy.copy(self)
        other._spans, other._feeder = list(self._spans), self._feeder.fork()
        other.engine = other._feeder.conversation.engine
        return other

    def warm_up(self) -> None:
        """Make one call, and forget it."""
        positions = np.tile(np.arange(self._fixed.call_size), (self._rows, 1))
        self._feeder.conversation.feed(np.zeros((*positions.shape, *self._fixed.token_shape)), positions)
        self._start_again()

    def take_over(self, rows: int, context: Context | None) -> Feeder:
        """Return a feeder whose empty states take the place of the engine's one set."""
        self._held = None
        return Feeder(self._fixed, self.engine, self._backend, self._capacity, rows, context)

    def rewind(self, position: int) -> None:
        # What is left of a long prompt was given a long text's angles.
        switch = self._fixed.metadata.switch_length
        stale = (span.start for span in self._spans if span.passes(switch) and position <= (switch or 0))
        self._hold_at_most(min([position, *stale]))
        while self.end > position:
            self._output, last = None, self._spans[-1]
            self._spans[-1:] = [last.between(0, position)] if last.start < position else []

    def extend(self, tokens: Array, own: Array | None, *, each_token: bool) -> Array:
        """Run and append `tokens`, and return the first output for each row's last one, or for each."""
        span = self._spans[-1].followed_by(tokens) if self._spans and own is None else Span(self.end, tokens, own)
        self._catch_up()
        self._held = None
        output = self._feeder.run(span.tokens, span.start, span.own_positions, each_token=each_token)
        self._append(span)
        self._output, self._held = output[:, -1].copy() if each_token else output, span.end
        return output

    def continuation(
        self, count: int, stops: Collection[int], sampling: Sampling, drafter: Drafter | None
    ) -> Generator[int, None, None]:
        """Yield the tokens that follow, each of which joins the history."""
        rng, text = np.random.default_rng(sampling.seed), Text(self.tokens)
        # The outputs after the last token, and after each drafted one that may still come true.
        outputs, draft = list[Array](), list[int]()
        for left in range(count, 0, -1):
            if not outputs:
                draft = drafter.draft(text.tokens, self._room_for_draft(left - 1)) if drafter else []
                outputs = self._outputs_with(draft) if draft else [self._last_output()[0]]
            token = sampling.choose(outputs.pop(0), text.tokens, rng)
            if drafter:
                drafter.observe(token)
            if draft and draft.pop(0) != token:
                outputs, draft = [], []
                self._hold_at_most(self.end)
            if token in stops:
                return
            # It is run only when what follows it is wanted, so that the last token costs no call and no slot.
            self._append(self._spans[-1].followed_by(np.array([[token]] * self._rows)))
            text.append(token)
            yield token

    def _room_for_draft(self, wanted: int) -> int:
        """Return how many drafted tokens can share the last token's call, if that is still to be made."""
        if self._held != self.end - 1:
            return 0
        switch = self._fixed.metadata.switch_length
        end = min(switch, self._capacity) if switch and self.end <= switch else self._capacity
        return max(0, min(wanted, end - self.end))

    def _outputs_with(self, draft: list[int]) -> list[Array]:
        """Run the last token and a draft after it. The states then hold more than the conversation does."""
        last, self._held = self._spans[-1], None
        if last.is_one_id:
            outputs = self._feeder.step(np.array([[last.tokens.item(), *draft]]), last.start)
        else:
            span = last.between(self.end - 1, self.end).extended(np.broadcast_to(draft, (self._rows, len(draft))))
            outputs = self._feeder.run(span.tokens, span.start, span.own_positions, each_token=True)[0]
        self._held = self.end + len(draft)
        return list(outputs)

    def _append(self, span: Span) -> None:
        self._output = None
        self._spans.append(span)

    def _start_again(self) -> None:
        self._held = self._output = None
        self._feeder = self.take_over(self._rows, self._context)
        self._held = 0

    def _hold_at_most(self, position: int) -> None:
        if self._held is not None and self._held > position:
            self._held = None
            if self._fixed.can_go_back:
                self._feeder.go_back(position)
                self._held = position

    def _catch_up(self) -> None:
        """Run what the states lack: the last token yielded, or everything if they cannot be built on."""
        self._hold_at_most(self.end)
        if self._held is None:
            self._start_again()
        for span in joined_from(self._spans, self._held or 0, self._fixed.metadata.switch_length):
            self._held = None
            self._output = self._feeder.run(span.tokens, span.start, span.own_positions)
            self._held = span.end

    def _last_output(self) -> Array:
        last = self._spans[-1]
        if self._output is None and self._held == last.start and last.is_one_id:
            self._held = None
            self._output, self._held = self._feeder.step(last.tokens, last.start), last.start + 1
        if self._output is None:
            if (self._held or 0) >= self.end:  # after a rewind or a draft, so its last call is made again
                self._hold_at_most(max(0, self.end - self._fixed.call_size))
            self._catch_up()
        assert self._output is not None
        return self._output
