"""The outputs of the last layers' projections, kept through a walk so that their recompute skips those matmuls."""

import torch

from megatrain_cli.engine.device_batch import DeviceMicroBatch
from megatrain_cli.models.projections import Kept, worth_keeping
from megatrain_cli.models.skeleton import Skeleton
from megatrain_cli.plan.job import Placement


class KeptOutputs:
    """Allocated once: tensors that came and went among a layer's short-lived ones would leave holes."""

    def __init__(self, skeleton: Skeleton, placement: Placement, dtype: torch.dtype, device: torch.device) -> None:
        self._buffers = {
            index: {
                projection: torch.empty(placement.walk_tokens, projection.out_features, dtype=dtype, device=device)
                for projection in worth_keeping(skeleton.layers[index], skeleton.layout.hidden_size)
            }
            for index in placement.layers_kept(skeleton.layout)
        }

    def of(self, index: int, micro: DeviceMicroBatch) -> Kept:
        return {projection: micro.of(buffer) for projection, buffer in self._buffers.get(index, {}).items()}
