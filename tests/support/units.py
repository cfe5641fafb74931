"""Units that belong to no model."""

from megatrain_cli.core.layout import TensorLayout, arrange


def lay_out(name, shapes, frozen=()):
    """`shapes` has (names, shape) pairs, and `frozen` the first names of those that are not trained."""
    return arrange(name, [TensorLayout(names, shape, 0, names[0] not in frozen) for names, shape in shapes])
