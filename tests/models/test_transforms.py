"""A transform changes the model that trains, and the self-check's reference with it."""

from dataclasses import dataclass

import pytest
import torch

from megatrain_cli.errors import InputError
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import Freeze
from megatrain_cli.selfcheck.check import Request, choose_execution
from tests.support import families


@dataclass(frozen=True)
class Amplify:
    """Changes what the model computes."""

    only_on_meta: bool = False

    def apply(self, model):
        if model.device.type == "meta" or not self.only_on_meta:
            for layer in model.model.layers:
                layer.mlp.register_forward_hook(lambda _module, _inputs, output: 2 * output)


def checked(key, transform):
    config = families.config_of(key)
    layout = StreamedModel(config, torch.device("cpu"), ExecutionConfig(transforms=(transform,))).layout
    return choose_execution(config, layout, Request(40, True, False, torch.float32, transforms=(transform,)))


def test_the_engine_is_judged_against_the_transformed_model():
    assert checked("llama", Amplify()).transforms == (Amplify(),)
    with pytest.raises(InputError, match="its logits and plain transformers' differ"):
        checked("llama", Amplify(only_on_meta=True))


def test_training_only_weights_whose_gradients_are_mostly_rounding_passes_the_check():
    """Half of these are the keys' biases, on which the softmax does not depend."""
    names = [name for name, _ in families.build("opt").named_parameters() if "k_proj" not in name]
    assert checked("opt", Freeze(tuple(names))).attention == "megatrain"
