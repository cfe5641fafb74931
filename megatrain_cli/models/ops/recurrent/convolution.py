"""A short causal convolution of each channel alone, as a sum of shifted inputs, which the compiler fuses."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatrain_cli.models.ops.documents import Documents


def convolve(
    inputs: Tensor, weight: Tensor, dilation: int, documents: Documents, earlier: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Convolves [tokens, channels] with [channels, taps], in fp32. No token sees another document's.

    A chunk of a long row also gets `earlier`, the inputs that it reaches back to, in fp32. With the output, it then
    returns those for the next chunk.
    """
    tokens = len(inputs)
    taps = weight.float().unbind(-1)
    reach = (len(taps) - 1) * dilation
    extended = pad(inputs, (0, 0, reach, 0)) if earlier is None else torch.cat([earlier.to(inputs.dtype), inputs])
    positions = torch.arange(tokens, dtype=torch.int32, device=inputs.device) - documents.starts
    output = inputs * taps[-1]
    for start, tap in zip(range(0, reach, dilation), taps[:-1], strict=True):
        shifted = extended[start : start + tokens]
        if earlier is None:
            shifted = shifted.where(positions[:, None] >= reach - start, 0)
        output = output + shifted * tap
    return output, None if earlier is None else extended[tokens:].to(torch.float32, copy=True)
