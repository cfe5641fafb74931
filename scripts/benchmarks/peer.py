"""Trains with one of the peers that compare_peers.py times, and appends a line of metrics after each step.

All of them compute in bf16, keep fp32 weights and AdamW moments, and clip the gradient. On a GPU they have Liger's
kernels. The folder holds config.json and rows.jsonl, as scripts/benchmarks/train.py writes them.
"""

import argparse
import importlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

MAX_GRAD_NORM = 1.0
# The fastest first. On an H200, cuDNN's is over one and a half times as fast as flash.
ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_TENSORS_AN_UPDATE = 16
_PINNED_RAM = {"device": "cpu", "pin_memory": True}

# Takes a step's micro-batches, which are of one size. Returns the loss and the gradient's norm before clipping.
Step = Callable[[Sequence[Tensor]], tuple[Tensor, Tensor]]


def build_model(folder: Path, device: torch.device, liger: bool) -> PreTrainedModel:
    """In bf16 and on the device, where drawing billions of weights takes no time."""
    config = AutoConfig.from_pretrained(folder, use_cache=False)
    if liger:
        getattr(importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{config.model_type}")()
    torch.manual_seed(0)
    with device:
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.train()
    return model


def no_offload(model: PreTrainedModel, lr: float, micro_batches: int, rows: int, recompute: bool) -> Step:
    """bf16 weights and gradients beside the fp32 state: as small as autocast, without its casts in each forward."""
    if recompute:
        _recompute_layers(model)
    weights = list(model.parameters())
    # A few tensors at a time, so that the whole gradient never exists in fp32.
    groups = [weights[start : start + _TENSORS_AN_UPDATE] for start in range(0, len(weights), _TENSORS_AN_UPDATE)]
    masters = [[weight.detach().float() for weight in group] for group in groups]
    optimizers = [torch.optim.AdamW(group, lr=lr, weight_decay=0.0, fused=True) for group in masters]

    def step(batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        loss = _accumulate(model, batches)
        norm = _norm([_gradient(weight) for weight in weights])
        scale = _clipping_scale(norm).reshape(1)  # with an axis, it makes the product fp32
        with torch.no_grad():
            for group, group_masters, optimizer in zip(groups, masters, optimizers, strict=True):
                for weight, master in zip(group, group_masters, strict=True):
                    master.grad = _gradient(weight) * scale
                    weight.grad = None
                optimizer.step()
                optimizer.zero_grad()
                for weight, master in zip(group, group_masters, strict=True):
                    weight.copy_(master)
        return loss, norm

    return step


def fsdp2(model: PreTrainedModel, lr: float, micro_batches: int, rows: int) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor

    _recompute_layers(model)
    mesh = init_device_mesh(model.device.type, (1,))
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    offload = CPUOffloadPolicy(pin_memory=model.device.type == "cuda")
    # The embedding and the head stay with the root, since Liger reads the head's weight without calling the head.
    for module in [*model.get_submodule("model.layers").children(), model]:
        for weight in module.parameters():
            if not isinstance(weight, DTensor):  # widened a layer at a time, or start-up would set the GPU's peak
                weight.data = weight.data.float()
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, lr=lr, weight_decay=0.0, fused=True)

    def step(batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        loss = _accumulate(model, batches)
        with torch.no_grad():
            # One rank holds every shard, so the norm needs no collective on the CPU.
            gradients = [weight.grad.to_local() for weight in weights if isinstance(weight.grad, DTensor)]
            norm = _norm(gradients)
            if norm > MAX_GRAD_NORM:
                for gradient in gradients:
                    gradient.mul_(_clipping_scale(norm))
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return step


def zero3(model: PreTrainedModel, lr: float, micro_batches: int, rows: int) -> Step:
    settings = {
        "offload_param": _PINNED_RAM,
        "overlap_comm": True,
        "stage3_prefetch_bucket_size": 200_000_000,
        "sub_group_size": 400_000_000,
    }
    return _with_deepspeed(model, lr, micro_batches, rows, settings)


def reflow(model: PreTrainedModel, lr: float, micro_batches: int, rows: int, offload_weights: bool) -> Step:
    """ZeRO-3 that updates on the CPU during backward. A step that clips does that update again, with the GPU idle."""
    settings: dict[str, Any] = {
        # As in its tutorial. One worker then has all the other cores.
        "reflow": {"enable_cpu_affinity": True, "main_thread_cores": 2},
        # Its examples have 4e8. It updates at most 5e7 values at a time, so a larger bucket only takes GPU memory.
        "reduce_bucket_size": 200_000_000,
        # As in its examples. torch rounds a pinned buffer up to a power of two, and this is just under one.
        "sub_group_size": 1_000_000_000,
        # Off in its examples for one GPU, which leave the weights there. Offloaded weights need it to be prefetched.
        "overlap_comm": offload_weights,
    }
    if offload_weights:
        settings |= {"offload_param": _PINNED_RAM, "stage3_prefetch_bucket_size": 200_000_000}
    return _with_deepspeed(model, lr, micro_batches, rows, settings)


def _with_deepspeed(model: PreTrainedModel, lr: float, micro_batches: int, rows: int, settings: dict[str, Any]) -> Step:
    """ZeRO-3 with the optimizer on the CPU. `settings` are the other keys of `zero_optimization`."""
    import deepspeed

    _recompute_layers(model)
    config = {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": lr, "weight_decay": 0.0}},
        "zero_optimization": {"stage": 3, "offload_optimizer": _PINNED_RAM, **settings},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

    def step(batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        losses = []
        for batch in batches:
            loss = engine(input_ids=batch, labels=batch).loss
            losses.append(loss.detach().clone())
            engine.backward(loss)  # divides by the number of micro-batches
            engine.step()  # updates only after the last of them
        return torch.stack(losses).mean(), torch.as_tensor(engine.get_global_grad_norm())

    return step


def with_peft(model: PreTrainedModel, lr: float, rank: int, recompute: bool) -> Step:
    """fp32 adapters on every linear layer but the head, under autocast, as transformers' Trainer runs them."""
    from peft import LoraConfig, get_peft_model
    from peft.helpers import disable_input_dtype_casting

    if recompute:
        _recompute_layers(model)
    adapted = get_peft_model(model, LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear"))
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=lr, weight_decay=0.0, fused=True)
    forward = torch.autocast(model.device.type, torch.bfloat16)(adapted.forward)

    def step(batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        # PEFT would widen each adapter's input to fp32, only for autocast to narrow it again.
        with disable_input_dtype_casting(adapted):
            loss = _accumulate(forward, batches)
        norm = torch.nn.utils.clip_grad_norm_(weights, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return step


PEERS: dict[str, Callable[[PreTrainedModel, float, int, int], Step]] = {
    "reflow": partial(reflow, offload_weights=False),
    "reflow-offload": partial(reflow, offload_weights=True),
    "zero3": zero3,
    "fsdp2": fsdp2,
    "recompute": partial(no_offload, recompute=True),
    "kept": partial(no_offload, recompute=False),
}


def train(
    peer: str,
    model: PreTrainedModel,
    steps: Tensor,
    rows: int,
    lr: float,
    rank: int | None = None,
    gpu_bytes: int | None = None,
) -> Iterator[dict[str, float | int | str]]:
    """`steps` is tokens by [step, row, position], and `rows` those in a micro-batch. Yields each step's metrics."""
    device = model.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    offloads = peer not in ("recompute", "kept")
    with _one_rank(device, needed=offloads), sdpa_kernel(ATTENTION_KERNELS, set_priority=True):
        if rank is None:
            step = PEERS[peer](model, lr, steps.shape[1] // rows, rows)
        else:
            step = with_peft(model, lr, rank, recompute=peer == "recompute")
        torch.cuda.empty_cache()  # of the weights that have moved to the host
        for number, tokens in enumerate(steps, 1):
            if gpu_bytes and device.type == "cuda" and number <= 2:  # again once the first step has loaded its kernels
                limit_gpu_memory(gpu_bytes)
            loss, norm = step(tokens.to(device).split(rows))
            if device.type == "cuda":
                torch.cuda.synchronize()
            yield {
                "step": number,
                "loss": loss.item(),
                "grad_norm": norm.item(),
                "device": name,
                "threads": torch.get_num_threads(),
            }


def limit_gpu_memory(budget: int) -> None:
    """Holds torch's allocator to what CUDA's context and libraries leave of the budget. The card must be ours alone."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    outside_torch = total - free - torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(min(1.0, max(0, budget - outside_torch) / total))


@contextmanager
def _one_rank(device: torch.device, needed: bool) -> Iterator[None]:
    if not needed:
        yield
        return
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")  # DeepSpeed expects a launcher to have set them
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = distributed.HashStore()  # type: ignore[attr-defined]
    distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _recompute_layers(model: PreTrainedModel) -> None:
    # This kind stops at the last tensor that backward needs, and so skips each layer's last matmul.
    model.activation_checkpointing_enable({"use_reentrant": False})


def _accumulate(model: Callable[..., Any], batches: Sequence[Tensor]) -> Tensor:
    losses = []
    for batch in batches:
        loss = model(input_ids=batch, labels=batch).loss / len(batches)
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def _gradient(weight: Tensor) -> Tensor:
    assert weight.grad is not None
    return weight.grad


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    norms = [torch.linalg.vector_norm(gradient, dtype=torch.float32) for gradient in gradients]
    return torch.stack(norms).square().sum().sqrt()


def _clipping_scale(norm: Tensor) -> Tensor:
    return (MAX_GRAD_NORM / norm).clamp(max=1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("metrics", type=Path)
    parser.add_argument("--rows-a-step", type=int, required=True)
    parser.add_argument("--rows", type=int, required=True, help="in a micro-batch")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--rank", type=int, help="train adapters with PEFT, as `recompute` or `kept`")
    parser.add_argument("--gpu-bytes", type=int, help="run out of memory rather than take more than this in a step")
    options = parser.parse_args()
    if options.rows < 1 or options.rows_a_step % options.rows:
        parser.error("--rows must divide --rows-a-step")
    if options.gpu_bytes:  # as megatrain does, so that fragments take little of the budget
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:  # torch would leave out hyperthreads, which megatrain's optimizer uses
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    with (options.folder / "rows.jsonl").open() as lines:
        steps = torch.tensor([json.loads(line)["input_ids"] for line in lines]).unflatten(0, (-1, options.rows_a_step))
    model = build_model(options.folder, device, liger=device.type == "cuda")
    with options.metrics.open("a") as metrics:
        for line in train(options.peer, model, steps, options.rows, options.lr, options.rank, options.gpu_bytes):
            print(json.dumps(line), file=metrics, flush=True)


if __name__ == "__main__":
    main()
