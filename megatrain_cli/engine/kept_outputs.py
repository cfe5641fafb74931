"""The outputs of the last layers' projections, kept through a walk so that their recompute skips those matmuls."""

import torch
from torch import Tensor

from megatrain_cli.engine.device_batch import DeviceMicroBatch
from megatrain_cli.models.projections import worth_keeping
from megatrain_cli.models.skeleton import Skeleton
from megatrain_cli.plan.job import Placement


class KeptOutputs:
    """Allocated once: tensors that came and went among a layer's short-lived ones would leave holes."""

    def __init__(self, skeleton: Skeleton, placement: Placement, dtype: torch.dtype, device: torch.device) -> None:
        self._buffers = {
            index: {
                name: torch.empty(placement.walk_tokens, projection.out_features, dtype=dtype, device=device)
                for name, projection in worth_keeping(skeleton.layers[index], skeleton.layout.hidden_size).items()
            }
            for index in placement.layers_kept(skeleton.layout)
        }

    def of(self, index: int, micro: DeviceMicroBatch) -> dict[str, Tensor]:
        return {name: micro.of(buffer) for name, buffer in self._buffers.get(index, {}).items()}
