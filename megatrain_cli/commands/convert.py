"""`megatrain convert`: tensor by tensor, under the source's names."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from megatrain_cli.checkpoint.disk_io import bytes_under, free_bytes, locked, nearest_existing, remove, staged_folder
from megatrain_cli.checkpoint.folder_lock import lock_file
from megatrain_cli.checkpoint.hf_export import write_index, write_model, write_safetensors
from megatrain_cli.checkpoint.native import (
    checkpoint_bytes_of,
    is_checkpoint,
    open_checkpoint,
    write_arrays,
    write_manifest,
)
from megatrain_cli.checkpoint.quantized.joining import decoded
from megatrain_cli.checkpoint.source_weights import headers_of, match_weights, open_tensors
from megatrain_cli.checkpoint.tensors import DTYPE_OF_SETTING, TORCH_NAMES, DamagedError, Tensor, dtype_for
from megatrain_cli.checkpoint.written_files import names_weights
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.weight_map import Header, WeightMap
from megatrain_cli.errors import DiskError, DoesNotFitError, InputError, MegatrainError, RunError
from megatrain_cli.events import Report, counter
from megatrain_cli.models.quantized.config_files import check_readable, refuse_gguf
from megatrain_cli.models.source.adapter_folder import WEIGHTS
from megatrain_cli.models.source.auxiliary_files import read_auxiliary_files, with_dtype, with_quantization
from megatrain_cli.models.source.cards import carried_card
from megatrain_cli.models.source.location import Location, locate
from megatrain_cli.quantities import counted, format_bytes
from megatrain_cli.recipe.paths import HUB_ID, BadPathError, find_model
from megatrain_cli.run_files import ADAPTER, MODEL, is_run, list_checkpoints, result_of

_Description = tuple[ModelLayout, WeightMap]


@dataclass(frozen=True)
class _Model:
    """What is to be written."""

    tensors: list[Tensor]
    files: dict[str, bytes]
    # Raises if the tensors do not fit the architecture. Unless told to wait, it does so only once that is known.
    check: Callable[[bool], object]


def convert_model(
    source: str,
    destination: Path,
    to: str | None,
    dtype: str | None,
    max_shard_bytes: int | None,
    report: Report,
    *,
    trust_remote_code: bool = False,
    base: str | None = None,
) -> str:
    """Convert a model, and return a line that says what was written."""
    destination = destination.expanduser().absolute()
    try:
        _check_destination(destination)
        location, is_ours = _find(source, trust_remote_code, base and _as_model_path(base), report)
        to = to or ("hf" if is_ours or location.adapter else "store")
        if to != "hf" and max_shard_bytes is not None:
            raise InputError("--max-shard-size applies to Hugging Face folders. Add --to hf, or leave it out.")
        if to == "adapter" and not (location.adapter and is_checkpoint(location.adapter.folder) and dtype is None):
            raise InputError("--to adapter takes a LoRA checkpoint, or a run that has one, and no --dtype.")
        wanted = DTYPE_OF_SETTING.get(dtype or "")
        reading: AbstractContextManager[_Model]
        if location.adapter is None:
            reading = _reading(location, wanted, trust_remote_code, report)
        else:
            from megatrain_cli.commands.convert_adapter import convert_adapter  # only this needs torch here

            tensors, files = convert_adapter(location, to, wanted, trust_remote_code, report)
            reading = nullcontext(_Model(tensors, files, lambda _: None))
        card = carried_card((location.adapter or location).folder, is_adapter=to == "adapter")
        with reading as model:
            _write(replace(model, files=model.files | card), destination.resolve(), to, max_shard_bytes, report)
    except DamagedError as error:
        if len(checkpoints := list_checkpoints(Path(source).expanduser())) > 1:
            raise InputError(f"{error.fault}. Convert the checkpoint before it instead: {checkpoints[1]}") from error
        raise
    except OSError as error:
        raise DiskError(f"{destination} was not written", error) from error
    size = format_bytes(sum(tensor.byte_count for tensor in model.tensors))
    kind = {"store": "store", "hf": "Hugging Face model", "adapter": "LoRA adapter"}[to]
    return f"Wrote a {kind} of {counted(len(model.tensors), 'tensor')}, {size}, to {destination}"


def _check_destination(path: Path) -> None:
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists, and is never overwritten. Remove it, or choose another folder.")
    if path.resolve().is_mount():
        raise InputError(f"{path} is a mount point, which no finished folder can replace. Give {path / 'model'}.")
    check_can_make(path)


def check_can_make(path: Path) -> None:
    parent = nearest_existing(path.resolve().parent)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{path} cannot be made: {parent} is not a folder that you may write to. Choose another.")


def _as_model_path(text: str) -> str:
    try:
        return find_model(text, Path())
    except BadPathError as error:
        raise InputError(f"--base: {error}") from error


def _find(source: str, trust_remote_code: bool, base: str | None, report: Report) -> tuple[Location, bool]:
    """Where SOURCE lies, and whether it is a store, a checkpoint or a run."""
    path = Path(source).expanduser().absolute()
    if not path.exists():
        if not HUB_ID.fullmatch(source):
            raise InputError(f"{source} is neither a folder nor a hub id. Check the spelling.")
        return locate(source, with_code=trust_remote_code, base=base), False
    if not path.is_dir():
        refuse_gguf(path)
        raise InputError(f"{path} is a file. Give the folder that holds the model's weights and its config.json.")
    of_a_run = is_run(path)
    if of_a_run:
        path = result_of(path, "Converting", report)
    if is_checkpoint(path) or (of_a_run and path.name not in (MODEL, ADAPTER)):
        open_checkpoint(path)  # before the config is parsed, so that damage to it is named as such
    is_ours = of_a_run or is_checkpoint(path)
    # Code that was trusted once travels on. Copying it runs none of it.
    return locate(str(path), with_code=trust_remote_code or is_ours, base=base), is_ours


@contextmanager
def _reading(source: Location, dtype: str | None, trust_remote_code: bool, report: Report) -> Iterator[_Model]:
    files = read_auxiliary_files(source)
    checkpoint = open_checkpoint(source.folder) if is_checkpoint(source.folder) else None
    if checkpoint is not None and dtype is None:  # it was checked when it was written
        tensors = checkpoint.model_tensors()
        # A checkpoint holds the text model in fp32, but for its frozen matrices. Its config is the source's.
        text_model = (tensor for tensor in tensors if tensor.array.dtype == "F32" or tensor.name in checkpoint.frozen)
        if checkpoint.training is not None and all(tensor.dtype == "F32" for tensor in text_model):
            files = with_dtype(files, TORCH_NAMES["F32"])
        yield _Model(tensors, with_quantization(files, source), lambda _: None)
        return
    check_readable(source.quantization, source.folder)
    if source.hub_id is not None:
        _build(source.folder, trust_remote_code)  # refuse before downloading
        from megatrain_cli.data.tokenizer.export import with_faithful_tokenizer  # slow, and only a hub id needs it

        # transformers corrects some tokenizers by their hub id, which a folder no longer has.
        files = with_faithful_tokenizer(files, source.folder, trust_remote_code, report)
    stored = checkpoint.tensors if checkpoint is not None else open_tensors(source.folder, source.fetch_weights)
    found = decoded(stored, source.quantization)
    with describing(source.folder, trust_remote_code, headers_of(found)) as description:
        match = cache(lambda: match_weights(found, *description.result()))
        rounded = {}
        if dtype is not None:
            _, weight_map = description.result()
            buffers = weight_map.stored_buffers()
            for tensor in (*match().used.values(), *(tensor for tensor in found if tensor.packed)):
                rounded[tensor.name] = replace(tensor, dtype=dtype_for(tensor.dtype, dtype, tensor.name in buffers))
            files = with_dtype(files, TORCH_NAMES[dtype])
        tensors = [rounded.get(tensor.name, tensor) for tensor in found]
        if dtype is None and any(tensor.packed for tensor in found):  # no float dtype has every bit in as little room
            tensors = stored
            files = with_quantization(files, source)
        yield _Model(tensors, files, lambda wait: (wait or description.done()) and match())


def _write(model: _Model, destination: Path, to: str, max_shard_bytes: int | None, report: Report) -> None:
    staging = destination.with_name(f".{destination.name}.partial")
    sizes = [tensor.byte_count for tensor in model.tensors]
    needed = sum(map(checkpoint_bytes_of, sizes)) + sum(map(len, model.files.values()))
    if needed > (free := free_bytes(destination) + bytes_under(staging)):
        raise DoesNotFitError(
            f"{destination} would take {format_bytes(needed)}, and its disk has {format_bytes(free)} free. "
            "Make room, or choose another disk or a smaller --dtype."
        )
    count = counter(report, "Converting", sum(sizes))

    def advance(byte_count: int) -> None:
        count(byte_count)
        model.check(False)

    destination.parent.mkdir(parents=True, exist_ok=True)
    if_taken = f"Another process is writing {destination}. Wait for it, or choose another folder."
    with lock_file(destination.with_name(f".{destination.name}.megatrain-lock"), if_taken, report):
        _check_staging(staging, model)
        staging.mkdir(exist_ok=True)
        with locked(staging, if_taken), staged_folder(destination, staging):
            for left_by_a_kill in staging.iterdir():
                remove(left_by_a_kill)
            if to == "store":
                rounded = [replace(tensor, array=tensor.rounded(), packed=None) for tensor in model.tensors]
                write_manifest(staging, [write_arrays(staging, rounded, advance)], model.files, training=None)
            elif to == "adapter":
                write_index(staging, [write_safetensors(staging / WEIGHTS, model.tensors, advance)], model.files)
            else:
                write_model(staging, model.tensors, model.files, advance, max_shard_bytes)
            model.check(True)


def _check_staging(staging: Path, model: _Model) -> None:
    """Refuse to clear a staging folder that holds more than a killed conversion leaves."""
    if not os.path.lexists(staging):
        return
    foreign = [staging]
    if staging.is_dir() and not staging.is_symlink():
        names = {Path(name).parts[0] for name in model.files}
        foreign = [path for path in staging.iterdir() if path.name not in names and not names_weights(path.name)]
    if foreign:
        raise InputError(
            f"The conversion works in {staging}, and would delete {foreign[0]}, which it does not write. Move that "
            "away, or choose another folder."
        )


@contextmanager
def describing(folder: Path, trust_remote_code: bool, headers: dict[str, Header]) -> Iterator[Future[_Description]]:
    """Runs `describe` in another process, since it takes seconds of importing in which tensors can be copied."""
    context = multiprocessing.get_context("spawn")
    receiving, sending = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(folder, trust_remote_code, headers, sending), daemon=True)
    process.start()
    sending.close()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(_receive, receiving)
        finally:
            process.kill()
            process.join()


def describe(folder: Path, trust_remote_code: bool, headers: dict[str, Header]) -> _Description:
    """The model's layout, and where the stored tensors go in it. Raises if the model is refused."""
    from megatrain_cli.models.weight_map.matching import match_names

    streamed_model = _build(folder, trust_remote_code)
    return streamed_model.layout, match_names(streamed_model.model, streamed_model.layout, headers, folder)


def _build(folder: Path, trust_remote_code: bool) -> Any:
    """The streamed model, which has no weights."""
    import torch

    from megatrain_cli.models.source.config import locate_model
    from megatrain_cli.models.streamed import StreamedModel
    from megatrain_cli.recipe.schema import ModelSettings

    settings = ModelSettings(path=str(folder), trust_remote_code=trust_remote_code)
    return StreamedModel(locate_model(settings, "add --trust-remote-code").config, torch.device("cpu"))


def _serve(folder: Path, trust_remote_code: bool, headers: dict[str, Header], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    gc.disable()  # a third of the time to import, in a process that lives for seconds
    with suppress(ConnectionError):  # the parent was killed
        try:
            pipe.send(describe(folder, trust_remote_code, headers))
        except MegatrainError as error:
            pipe.send(error)


def _receive(pipe: Connection) -> Any:
    try:
        answer = pipe.recv()
    except (EOFError, OSError):
        raise RunError("The process that reads the model's architecture ended with no answer.") from None
    if isinstance(answer, MegatrainError):
        raise answer
    return answer
