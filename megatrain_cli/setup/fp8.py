"""Refuses train.precision=fp8 where the device or the model cannot use it."""

from megatrain_cli.core.capabilities import FP8_CAPABILITY, FP8_WIDTH_MULTIPLE, Kernel
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.plan.cards import Card

_LEAST_UNSAID_SHARE = 0.9  # routers and gates are far less than the rest


def check_device_has_fp8(device: Device) -> None:
    features = device.features
    if features.is_gpu and Kernel.FP8_MATMUL not in features.kernels | features.replaced:
        raise _lacks_fp8(device.name)


def check_card_has_fp8(card: Card) -> None:
    if not card.has_fp8:
        raise _lacks_fp8(card.name)


def _lacks_fp8(name: str) -> InputError:
    capability = ".".join(map(str, FP8_CAPABILITY))
    return InputError(
        f"train.precision is fp8, but the {name} has no FP8 arithmetic. That takes compute capability {capability} or "
        "later, as an RTX 4090, an L40S or an H100 has. Set train.precision=auto."
    )


def check_model_takes_fp8(layout: ModelLayout, report: Report) -> None:
    """Refuses a model of which FP8 takes nothing, and says so where it leaves much."""
    rule = f"FP8 takes plain linear modules and stacked experts whose widths are multiples of {FP8_WIDTH_MULTIPLE}"
    if not layout.in_fp8:
        raise InputError(f"train.precision is fp8, but {rule}, and this model has none. Set train.precision=auto.")
    matrices = [tensor for layer in layout.calls_of for tensor in layer.base_tensors if tensor.is_matrix]
    share = sum(tensor.size for tensor in matrices if tensor.in_fp8) / sum(tensor.size for tensor in matrices)
    if share < _LEAST_UNSAID_SHARE:
        report(Notice(f"{rule}, which are {share:.0%} of this model's layers. The rest stays in bf16."))
