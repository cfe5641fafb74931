"""`megatrain convert --to gguf`: llama.cpp's own converter, run on a Hugging Face folder."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from megatrain_cli.checkpoint.disk_io import free_bytes, opened, remove, sync_folder
from megatrain_cli.checkpoint.folder_lock import lock_file
from megatrain_cli.checkpoint.native import is_checkpoint
from megatrain_cli.commands.convert import check_can_make, convert_model
from megatrain_cli.errors import DiskError, DoesNotFitError, InputError, MegatrainError, RunError
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.quantities import format_bytes
from megatrain_cli.run_files import MODEL, SUMMARY, is_run, point_to_best, read_json_object

SCRIPT = "convert_hf_to_gguf.py"
# conda-forge's later builds leave the converter out.
_CONDA_PACKAGE = "llama.cpp=8646"
_OUTTYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "q8_0": "q8_0"}
_OUTTYPE_OF_CONFIG = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_BYTES_A_VALUE = {"f32": 4.0, "f16": 2.0, "bf16": 2.0, "q8_0": 34 / 32}
# All that the work folder ever holds. The converter takes braces in a file's name for a template.
_HF_COPY = "model"
_RESULT = "model.gguf"
_LOG = "converter.log"
_WORK = {_HF_COPY, f".{_HF_COPY}.partial", f".{_HF_COPY}.megatrain-lock", _RESULT, _LOG}
_LINES_QUOTED = 6
_PROGRESS_SECONDS = 0.5
_TASK = "Writing the GGUF file"


@dataclass(frozen=True)
class GgufOptions:
    """The options of `megatrain convert` that apply to GGUF."""

    dtype: str | None = None
    converter: Path | None = None
    base: str | None = None
    trust_remote_code: bool = False


def convert_to_gguf(source: str, destination: Path, options: GgufOptions, report: Report) -> str:
    """Converts a model, and returns a line that says what was written."""
    destination = destination.expanduser().absolute()
    try:
        _check_destination(destination)
        script = find_converter(options.converter)
        folder = _ready_folder(source, options, report)
        with _work_folder(destination, report) as work:
            if folder is None:
                # A large model takes long to merge, so find out first whether the converter can start.
                _run(script, ["--help"], work, lambda: None)
                if lacking := _lacking_module(work):
                    raise lacking
                folder = work / _HF_COPY
                trusted = options.trust_remote_code
                convert_model(source, folder, "hf", None, None, report, trust_remote_code=trusted, base=options.base)
            else:
                report(Notice(f"Converting {folder}."))
            _write(script, folder, work, destination, options.dtype, report)
            size = (work / _RESULT).stat().st_size
            with opened(work / _RESULT, os.O_RDONLY) as descriptor:
                os.fsync(descriptor)
            _check_destination(destination)
            (work / _RESULT).rename(destination)
            sync_folder(destination.parent)
    except OSError as error:
        raise DiskError(f"{destination} was not written", error) from error
    return f"Wrote a GGUF file of {format_bytes(size)} to {destination}"


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder, and GGUF is one file. Give a name such as {path / _RESULT}.")
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and is never overwritten. Remove it, or choose another name.")
    check_can_make(path)


def find_converter(given: Path | None) -> Path:
    """`given` is the script, or a folder of llama.cpp's."""
    if given is not None:
        given = given.expanduser().absolute()
        if found := next(filter(Path.is_file, (given, given / SCRIPT, given / "bin" / SCRIPT)), None):
            return found
        raise InputError(f"--converter: {given} is neither llama.cpp's {SCRIPT} nor a folder that holds it.")
    if found := next(filter(os.path.isfile, (folder / SCRIPT for folder in _usual_folders())), None):
        return found
    raise InputError(
        f"GGUF is written by llama.cpp's {SCRIPT}, which is neither on PATH nor in ~/llama.cpp. Get it with one of:\n"
        f"  conda create --prefix ~/llama.cpp --channel conda-forge {_CONDA_PACKAGE}\n"
        "  git clone https://github.com/ggml-org/llama.cpp ~/llama.cpp\n"
        f"Then add what it imports:\n  {_pip_install('gguf', 'sentencepiece')}\n"
        "If you have it elsewhere, give that place as --converter."
    )


def _usual_folders() -> Iterator[Path]:
    """Not the working folder, whose files may be anyone's."""
    yield from filter(Path.is_absolute, map(Path, os.get_exec_path()))
    if program := shutil.which("llama-cli"):
        folder = Path(program).resolve().parent
        yield folder
        if folder.parts[-2:] == ("build", "bin"):  # of a clone
            yield folder.parents[1]
    home = Path("~/llama.cpp").expanduser()
    yield from (home, home / "bin")


def _pip_install(*packages: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])


def _ready_folder(source: str, options: GgufOptions, report: Report) -> Path | None:
    """The Hugging Face folder that holds SOURCE's weights, if there is one that the converter can take as it is."""
    folder = Path(source).expanduser().absolute()
    if options.base is not None or not folder.is_dir():
        return None
    if is_run(folder):
        # Only the summary tells that the export has the latest weights.
        if not read_json_object(folder / SUMMARY).get("dtype") or not (folder / MODEL / "config.json").is_file():
            return None
        point_to_best(folder, folder / MODEL, report)
        return folder / MODEL
    if any(folder.glob("*.py")) and not options.trust_remote_code:  # the converter would run some without asking
        return None
    is_model = (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))
    return folder if is_model and not is_checkpoint(folder) else None


@contextmanager
def _work_folder(destination: Path, report: Report) -> Iterator[Path]:
    """An empty folder beside the destination, which is gone on leaving. What a kill left in it is removed first."""
    work = destination.with_name(f".{destination.name}.partial")
    destination.parent.mkdir(parents=True, exist_ok=True)
    if_taken = f"Another process is writing {destination}. Wait for it, or choose another name."
    with lock_file(destination.with_name(f".{destination.name}.megatrain-lock"), if_taken, report):
        if os.path.lexists(work) and (work.is_symlink() or not work.is_dir() or set(os.listdir(work)) - _WORK):  # noqa: PTH208
            raise InputError(f"The conversion works in {work}, which holds other files. Move that away.")
        remove(work)
        work.mkdir()
        try:
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _write(script: Path, folder: Path, work: Path, destination: Path, dtype: str | None, report: Report) -> None:
    config = read_json_object(folder / "config.json")
    configs = (config, read_json_object(folder / "config.json", "text_config"))
    named = next(filter(None, (each.get(key) for each in configs for key in ("dtype", "torch_dtype"))), None)
    stored = _OUTTYPE_OF_CONFIG.get(str(named))
    outtype = _OUTTYPES[dtype] if dtype else stored or "auto"
    # An estimate: the converter leaves out what reads images, and decodes some quantised weights.
    expected = sum(path.stat().st_size for path in folder.glob("model*.safetensors"))
    if stored is not None:
        expected = int(expected * _BYTES_A_VALUE[outtype] / _BYTES_A_VALUE[stored])
    if expected > (free := free_bytes(work)):
        raise DoesNotFitError(
            f"{destination} would take about {format_bytes(expected)}, and its disk has {format_bytes(free)} free. "
            "Make room, or choose another disk or a smaller --dtype."
        )

    def show_progress() -> None:
        with suppress(FileNotFoundError):
            # The converter's slow start would make the time that is left look endless.
            if (written := (work / _RESULT).stat().st_size) > expected // 100:
                report(Progress(_TASK, min(written, expected - 1), expected))

    report(Notice(f"Running {script}."))
    arguments = [str(folder), "--outfile", str(work / _RESULT), "--outtype", outtype]
    status = _run(script, [*arguments, f"--model-name={destination.stem}"], work, show_progress)
    if status != 0 or not _is_gguf(work / _RESULT):
        raise _lacking_module(work) or _failure(script, status, work)
    report(Progress(_TASK, expected, expected))


def _run(script: Path, arguments: list[str], work: Path, meanwhile: Callable[[], None]) -> int:
    """Runs the converter under this Python, which has torch and transformers. Returns its exit status."""
    # It imports modules that lie beside it, and has all the files that it needs.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    environment["HF_HUB_OFFLINE"] = "1"
    command = [sys.executable, str(script), *arguments]
    with (work / _LOG).open("wb") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_PROGRESS_SECONDS)
            meanwhile()
    finally:
        process.kill()
        process.wait()


def _is_gguf(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _last_lines(work: Path) -> list[str]:
    lines = (work / _LOG).read_text(errors="replace").splitlines()
    return [line for line in lines if line.strip()][-_LINES_QUOTED:]


def _lacking_module(work: Path) -> InputError | None:
    found = re.fullmatch(r"ModuleNotFoundError: No module named '(\w+)[\w.]*'", "".join(_last_lines(work)[-1:]))
    if found is None:
        return None
    fault = f"llama.cpp's converter needs the module {found[1]}, which this Python lacks."
    if found[1] in ("gguf", "sentencepiece"):
        return InputError(f"{fault} Run:\n  {_pip_install('gguf', 'sentencepiece')}")
    return InputError(f"{fault} Install it with pip, or if it is part of llama.cpp, give a whole clone as --converter.")


def _failure(script: Path, status: int, work: Path) -> MegatrainError:
    lines = _last_lines(work)
    ending = f"was killed by signal {-status}" if status < 0 else f"wrote no model, and exited with status {status}"
    text = "\n  ".join([f"llama.cpp's converter, {script}, {ending}. Its last lines:", *lines])
    last = "".join(lines[-1:])
    if "No space left" in last or "Disk quota" in last or re.search(r"requested and \d+ written", last):
        return DoesNotFitError(f"{text}\nMake room, or choose another disk or a smaller --dtype.")
    advice = "A newer clone of llama.cpp may know this model. Give it as --converter."
    if "not supported" in last or "NotImplementedError" in last:
        return InputError(f"{text}\n{advice}")
    return RunError(f"{text}\n{advice}")
