"""torch.compile, where it works."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FunctionType
from typing import Any, Literal, TypeVar

import torch
import transformers
from torch._dynamo.exc import TorchDynamoException
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.utils import dlpack

from megatrain_cli.errors import RunError
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.system.caches import source_digest

_Result = TypeVar("_Result")

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # Dropout must draw the same numbers in the forward graph and in the recompute, which are compiled apart.
    "fallback_random": True,
    # Trying out variants of a kernel copies its operands, on the device or to gigabytes of pinned RAM that are never
    # given back. No plan could count that.
    "shape_padding": False,
    "triton.autotune_pointwise": False,
    "deterministic": True,
    # Otherwise a choice between kernels hangs on the number of tokens, and a short micro-batch is compiled again.
    "triton.mix_order_reduction_non_strict_mode": True,
}
# Inductor can do both sums of a norm's backward in one kernel, in blocks of up to this many tokens. It does not mask
# the rest of the last block, where Gemma 4's norm gives NaN.
TOKEN_BLOCK = 16
# One graph for each kind of layer and layout. torch's default of 8 would turn to eager without a word.
_MOST_GRAPHS = 64
# Where the custom operators are. torch's caches know one only by its name, yet a graph holds its shapes and backward.
OPERATOR_PACKAGES = ("models", "core")
# What `sdpa_kernel` leaves in a graph. They only pick attention's kernel, by arguments that the graph's key covers.
_CACHEABLE = {"torch.nn.attention._backend_from_string": "", "torch.nn.attention._sdpa_kernel": ""}


def _probe(values: torch.Tensor) -> torch.Tensor:
    return values.exp() + 1


@cache
def _cache_whole_graphs() -> None:
    """Has a later run skip AOTAutograd's tracing too, and adds to the caches' keys what torch leaves out of them."""
    # Dynamo traces an autograd.Function's forward and backward into the graph, so the key covers both.
    functorch_config.autograd_cache_allow_custom_autograd_functions = True
    inductor_config.unsafe_marked_cacheable_functions = inductor_config.unsafe_marked_cacheable_functions | _CACHEABLE
    versions: list[object] = [source_digest(*OPERATOR_PACKAGES), transformers.__version__]
    with suppress(RuntimeError):  # it raises where the cuDNN that is loaded does not suit torch
        versions.append(torch.backends.cudnn.version())  # on which the choice of an attention kernel depends
    torch.compiler.config.cache_key_tag += repr(versions)


@cache
def _copy_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function under another name, by which dynamo tells it from the first."""
    code = function.__code__.replace(co_name=f"{function.__name__}_apart")
    return FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)


def _describe(error: TorchDynamoException) -> str:
    cause = getattr(error, "inner_exception", error)  # the wrapper's first line names only the backend
    first_line = str(cause).strip().partition("\n")[0]
    fix = f"If it has run before, delete {cache_dir()}, where a file may be damaged"
    return f"torch.compile cannot run here ({type(cause).__name__}: {first_line}. {fix})"


class Compiler:
    """Runs functions compiled, if the setting says so. With `auto` it turns to eager, with a warning, on a failure."""

    def __init__(self, device: Device, setting: bool | Literal["auto"], report: Report) -> None:
        self.enabled = bool(setting)
        self._required = setting is True
        self._report = report
        # Is told of a failure that comes after the plan was made, and may raise.
        self.before_running_eagerly: Callable[[str], None] = lambda failure: None
        self._compiled: dict[tuple[Callable[..., Any], bool], Callable[..., Any]] = {}
        self._is_apart = False
        if self.enabled:
            # With so few kernels, worker processes gain little, and would hold their RAM for the whole run.
            inductor_config.compile_threads = 1
            _cache_whole_graphs()
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # advice to round fp32 operands
            warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")  # for a router's few choices
            warnings.filterwarnings("ignore", "bf16 and fp16 are mixed")  # the CPU's, as codes decode through fp16
        # Found out now, because the plan depends on it.
        self.run(_probe, lambda probe: probe(torch.ones(8, device=device.torch)))

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For a second model's calls. Had a function seen both models' sizes, dynamo would make variables of them."""
        self._is_apart = True
        try:
            yield
        finally:
            self._is_apart = False

    def run(
        self, function: Callable[..., Any], attempt: Callable[[Callable[..., Any]], _Result], *, in_blocks: bool = False
    ) -> _Result:
        """Calls `attempt` with the compiled function, or failing that with the function itself.

        `in_blocks` promises that the tokens come in a multiple of TOKEN_BLOCK.
        """
        if self.enabled:
            traced = _copy_of(function) if self._is_apart else function
            if (traced, in_blocks) not in self._compiled:
                options = _INDUCTOR_OPTIONS | {"triton.mix_order_reduction": in_blocks}
                self._compiled[traced, in_blocks] = torch.compile(traced, options=options)
            try:
                # A backward is compiled with its forward, so that a failure comes while there is still a way back.
                with (
                    torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
                    functorch_config.patch(force_non_lazy_backward_lowering=True),
                ):
                    return attempt(self._compiled[traced, in_blocks])
            except TorchDynamoException as error:
                failure = _describe(error)
                if self._required:
                    raise RunError(f"{failure}. Fix that, or set resources.compile=false.") from error
                self.before_running_eagerly(failure)
                self._report(Notice(f"{failure}. Running eagerly, which is slower.", warning=True))
                self.enabled = False
        return attempt(function)


def vary(tensor: torch.Tensor, *dimensions: int) -> torch.Tensor:
    """Have the compiler treat these sizes as variables from the start, rather than compile again when they change."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def without_offset(part: torch.Tensor) -> torch.Tensor:
    """Part of a buffer, as a detached tensor that shares its memory but does not show where in the buffer it lies.

    A graph that was compiled for a later part would not take the first, and would not count on aligned addresses.
    """
    part = part.detach()
    # As a capsule, or torch would order the streams as if another library were to read it.
    return dlpack.from_dlpack(dlpack.to_dlpack(part)) if part.storage_offset() else part  # type: ignore[attr-defined]
