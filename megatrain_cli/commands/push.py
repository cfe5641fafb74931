"""`megatrain push`: a model's own files go to a repository on the Hugging Face hub, in one commit."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, errors, get_token
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from megatrain_cli.commands.model_files import (
    BASE_KEY,
    model_files,
    names_under,
    texts_set_by_templates,
    without_local_paths,
)
from megatrain_cli.errors import DiskError, InputError, RunError, one_line
from megatrain_cli.events import Notice, Report
from megatrain_cli.models.source import adapter_folder, cards
from megatrain_cli.quantities import counted, format_bytes, some
from megatrain_cli.run_files import ADAPTER, BEST, KEPT_RECORD, MODEL, SUMMARY, is_run, point_to_best, read_json_object

# What an earlier model may have left in the repository, and transformers would load along with the new one.
_OF_A_MODEL = re.compile(
    r"(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|((adapter|generation|tokenizer|processor|preprocessor|hf_quant)_)?config\.json"
    r"|(megatrain_base|added_tokens|special_tokens_map|tokenizer|tekken|vocab|chat_template)\.json"
    r"|tokenizer\.model|merges\.txt|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."

_Files = dict[str, Path | bytes]


@dataclass(frozen=True)
class PushOptions:
    """The options of `megatrain push`."""

    public: bool = False
    base: str | None = None  # the hub id of the model's base
    dry_run: bool = False
    replace: bool = False  # a model in the repository that megatrain did not train


class _Repository(NamedTuple):
    """What the hub has before the push."""

    is_private: bool
    files: list[str]
    is_of_a_run: bool  # its card has the tag that a run writes


def push_model(source: Path, repository: str, options: PushOptions, report: Report) -> str:
    """Uploads a run's result, or the model in a folder. Returns what to print."""
    _check_id(repository, "REPO")
    if options.base is not None:
        _check_id(options.base, "--base")
    try:
        folder = _choose_folder(source.expanduser().absolute(), report)
        files = _gather(folder, options.base, report)
        size = sum(len(each) if isinstance(each, bytes) else each.stat().st_size for each in files.values())
    except OSError as error:
        raise DiskError(f"{source} cannot be read", error) from error
    what = f"{counted(len(files), 'file')}, {format_bytes(size)}, from {folder}"
    if options.dry_run:
        return "\n".join([f"Would push {what} to {repository}:", *files])
    if constants.HF_HUB_OFFLINE:
        raise InputError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it.")
    if get_token() is None:
        raise InputError(f"You are not logged in to the hub. {_LOG_IN}")
    url, is_private = _explaining_upload(files, repository, options, report)
    return f"Pushed {what} to {url}, which is {'private' if is_private else 'public'}."


def _check_id(text: str, label: str) -> None:
    try:
        validate_repo_id(text)
    except errors.HFValidationError:
        raise InputError(f"{label} must be a hub id such as my-name/my-model, not {text}.") from None


def _choose_folder(path: Path, report: Report) -> Path:
    """Of a run, the model that it ended with, or else its adapter."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run's folder, or that of a model or an adapter.")
    if not is_run(path):
        return path
    held = [path / name for name in (MODEL, ADAPTER, BEST) if (path / name).is_dir()]
    results = [folder for folder in held if folder.name != BEST]
    summary = read_json_object(path / SUMMARY)
    if not summary.get("dtype") or not results:
        fault = "has no export of its last step" if summary else "has not finished"
        fix = f"Name the folder to push: {' or '.join(map(str, held))}" if held else "Use `megatrain convert` first"
        raise InputError(f"The run in {path} {fault}. {fix}.")
    chosen = results[0]
    point_to_best(path, chosen, report)
    if len(results) > 1:
        report(Notice(f"This is the merged model. To push the adapter alone, give {path / ADAPTER}."))
    return chosen


def _gather(folder: Path, base: str | None, report: Report) -> _Files:
    names = model_files(folder)
    files: _Files = {name: without_local_paths(folder, name, base) or folder / name for name in names}
    if others := sorted(set(names_under(folder)) - {*names, KEPT_RECORD}):
        report(Notice(f"These are not the model's own files, and are left out: {some(others)}."))
    if cards.CARD not in files:
        report(Notice(f"{folder} has no model card, so the repository will not say what the model is.", warning=True))
    elif base is not None:
        card = cards.read_card(folder)
        files[cards.CARD] = cards.with_header(card, cards.header_of(card) | {"base_model": base})
    if variables := texts_set_by_templates(folder, names):
        text = f"The chat template holds the values of {some(variables)}, so whoever gets the model can read them."
        report(Notice(text, warning=True))
    config = files.get(adapter_folder.CONFIG)
    if isinstance(config, bytes) and json.loads(config)[BASE_KEY] is None:
        text = "The adapter's base is a local folder, whose path is left out. If the hub has it, name it with --base."
        report(Notice(text, warning=True))
    return files


def _explaining_upload(files: _Files, repository: str, options: PushOptions, report: Report) -> tuple[str, bool]:
    try:
        return _upload(HfApi(), files, repository, options, report)
    except InputError:
        raise
    except Exception as error:  # the HTTP client and the transfer library each have exceptions of their own
        reason = one_line(error)
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise InputError(f"The hub refused {repository} ({reason}). Check the name. {_LOG_IN}") from error
        raise RunError(
            f"The push to {constants.ENDPOINT} failed ({reason}). Run the command again: files that have arrived are "
            "not sent twice."
        ) from error


def _upload(api: HfApi, files: _Files, repository: str, options: PushOptions, report: Report) -> tuple[str, bool]:
    """Returns the repository's address, and whether it is private."""
    if "/" not in repository:
        repository = f"{api.whoami()['name']}/{repository}"
    found = _open_repository(api, repository, options.public)
    if not found.is_private and not options.public:
        raise InputError(
            f"{repository} exists and is public, so nothing was pushed. Add --public to publish there, or choose "
            "another name."
        )
    earlier_model = sorted(filter(_OF_A_MODEL.fullmatch, found.files))
    if earlier_model and not found.is_of_a_run and not options.replace:
        raise InputError(
            f"{repository} holds a model that megatrain did not train, going by its card: {some(earlier_model)}. "
            "Nothing was pushed. Choose another name, or add --replace to put this model in its place."
        )
    if found.is_private and options.public:  # opening it would also publish all that it has ever held
        report(Notice(f"{repository} exists and stays private. Its settings on the hub make it public.", warning=True))
    outdated = [name for name in earlier_model if name not in files]
    if outdated:
        report(Notice(f"These files of the repository's earlier model stay only in its history: {some(outdated)}."))
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name, is_folder=False) for name in outdated),
        *(CommitOperationAdd(name, content) for name, content in files.items()),
    ]
    api.create_commit(repository, operations, commit_message="Upload the model with megatrain")
    return f"{api.endpoint}/{repository}", found.is_private


def _open_repository(api: HfApi, repository: str, public: bool) -> _Repository:
    """Creates it unless it exists."""
    try:
        api.create_repo(repository, private=not public)
    except errors.HfHubHTTPError as error:
        # A token may be allowed to write to one repository, and not to create any.
        if error.response.status_code not in (401, 403, 409):
            raise
        try:
            found = api.model_info(repository)
        except errors.RepositoryNotFoundError:
            raise error from None
        files = [sibling.rfilename for sibling in found.siblings or []]
        return _Repository(found.private is True, files, cards.TAG in (found.tags or []))
    return _Repository(not public, [], False)
