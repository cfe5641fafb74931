"""A linear function in FP8, from the format's definition and in fp64. It uses no code of ours, nor torch's casts."""

import torch

# E4M3's magnitudes, in the order of their bits: the subnormals, and then 15 binades. The last code is NaN.
MAGNITUDES = torch.tensor(
    [
        (mantissa + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 10)
        for exponent in range(16)
        for mantissa in range(8)
    ],
    dtype=torch.float64,
)[:-1]


def rounded(values, largest):
    """To the nearest value of the format, scaled so that its greatest is `largest`."""
    scale = largest.double().clamp(min=1e-30) / MAGNITUDES[-1].item()
    magnitudes = MAGNITUDES.to(values.device)
    nearest = torch.bucketize((values.abs() / scale).contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    return values.sign() * magnitudes[nearest] * scale


def largest_of_rows(values):
    return values.abs().amax(-1, keepdim=True).double()


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight):
        rows, weight = inputs.flatten(0, -2).double(), weight.bfloat16().double()
        context.operands = rounded(rows, largest_of_rows(rows)), rounded(weight, weight.abs().max())
        return (context.operands[0] @ context.operands[1].T).float().unflatten(0, inputs.shape[:-1])

    @staticmethod
    def backward(context, grad_output):
        rows, weight = context.operands
        gradient = grad_output.flatten(0, -2).double()
        grad_rows = rounded(gradient, largest_of_rows(gradient)) @ weight
        sizes = largest_of_rows(rows).clamp(min=1e-30)
        grad_weight = rounded(gradient * sizes, (gradient * sizes).abs().max()).T @ (rows / sizes)
        return grad_rows.float().unflatten(0, grad_output.shape[:-1]), grad_weight.float()


def linear(inputs, weight, bias=None):
    output = Linear.apply(inputs, weight)
    return output if bias is None else output + bias


def in_fp8(model, *_):
    """Has a plain model's layers compute so. It serves as `before_example`."""
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda inputs, module=module: linear(inputs, module.weight, module.bias)
