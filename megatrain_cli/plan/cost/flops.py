"""The arithmetic that a step is credited with. Padding, recompute and the embedding lookup earn nothing."""

from collections.abc import Sequence

from megatrain_cli.core.layout import ModelLayout


def model_flops(layout: ModelLayout, lengths: Sequence[int]) -> int:
    """For one forward and one backward pass over examples of these lengths.

    A token earns only for the experts that it is routed to, and a frozen matrix not for its own gradient.
    """
    matrices = (2 + layout.head_matrix_trains) * layout.vocab_size * layout.hidden_size
    scores = 0
    squares = {window: _squares(lengths, window) for window in set(layout.windows)}
    for index, ((active, trained), window) in enumerate(zip(layout.active_sizes, layout.windows, strict=True)):
        backward = index in layout.backward_layers
        matrices += (1 + backward) * active + trained
        scores += (1 + 2 * backward) * squares[window]
    return 2 * (matrices * sum(lengths) + layout.widths.query * scores)


def _squares(lengths: Sequence[int], window: int | None) -> int:
    """Twice the query-key pairs: a causal triangle, less the corner that a window cuts off."""
    return sum(length**2 - (0 if window is None else max(0, length - window) ** 2) for length in lengths)
