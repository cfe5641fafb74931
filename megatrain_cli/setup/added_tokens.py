"""Gives the model the recipe's chat template and added tokens, before any data or weights are read.

The changed files go into a temporary folder, from which all later code loads the tokenizer as it would the model's own.
"""

from dataclasses import replace
from pathlib import Path

from megatrain_cli.data.chat import given_templates
from megatrain_cli.data.chat.given_templates import GivenTemplate, special_token
from megatrain_cli.data.chat.template import template_file
from megatrain_cli.data.tokenizer.edits import Files, take_eos_in_training, with_added_tokens, with_eos
from megatrain_cli.data.tokenizer.load import Tokenizer, has_tokenizer, load_tokenizer
from megatrain_cli.errors import DiskError, InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.models.build import build_on_meta
from megatrain_cli.models.source.auxiliary_files import read_auxiliary_files, with_stop_ids
from megatrain_cli.models.source.config import ModelSource, with_room_for
from megatrain_cli.models.source.vocabulary import growing_settings, vocab_size_of
from megatrain_cli.models.transforms import Freeze
from megatrain_cli.quantities import counted, some
from megatrain_cli.recipe.paths import CHATML
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.system.scratch import scratch_folder


def with_chat_tokens(source: ModelSource, recipe: Recipe, lender: Path | None, report: Report) -> ModelSource:
    """The source with the recipe's template and tokens. `lender` is the folder of a model that has the template."""
    source = _as_the_run_tokenized(source)
    may_add = recipe.model.add_tokens is not False
    asked = recipe.model.add_tokens or ()
    if recipe.data.chat_template is None and not asked:
        return source
    if not has_tokenizer(source.tokenizer_folder):
        if template_file(recipe.data) is not None and not asked:
            return source
        key = "model.add_tokens" if asked else "data.chat_template"
        raise InputError(
            f"{key}: the model's folder {source.tokenizer_folder} holds no tokenizer. Copy its files there."
        )
    tokenizer = load_tokenizer(source.tokenizer_folder, source.with_code)
    given = _given_template(source, tokenizer, recipe, lender)
    is_from_a_file = lender is None and not given.sources
    if may_add and is_from_a_file and given.tokens and not asked and not _can_learn_tokens(source, recipe):
        text = "The template's markers stay text, since this model's embedding or head is frozen or cannot grow."
        report(Notice(text, warning=True))
        return source
    wanted = {token.content: token for token in given.tokens if may_add}
    wanted = {text: wanted.get(text) or special_token(text) for text in [*asked, *wanted]}
    known = tokenizer.get_added_vocab()
    lacking = [token for text, token in wanted.items() if text not in known]
    if not lacking and not given.sources:
        return source
    files = read_auxiliary_files(source, given.sources.get("default"))
    if "tool_use" in given.sources:
        files["additional_chat_templates/tool_use.jinja"] = given.sources["tool_use"].encode()
    ids: dict[str, int] = {}
    if lacking:
        files, ids = with_added_tokens(files, tokenizer, lacking)
    if stops := [id_ for id_ in map((known | ids).get, given.stops) if id_ is not None]:
        files = with_stop_ids(files, [*sorted(StopTokens(source, files).stop_ids), *stops], source)
    changed = _with_files(source, files)
    if not ids:
        return changed
    if not ids.items() <= load_tokenizer(changed.tokenizer_folder, source.with_code).get_added_vocab().items():
        raise InputError(f"The tokenizer in {source.tokenizer_folder} does not take added tokens. Use those it has.")
    return _with_rows(changed, ids, set(tokenizer.get_vocab().values()), report)


def _given_template(source: ModelSource, tokenizer: Tokenizer, recipe: Recipe, lender: Path | None) -> GivenTemplate:
    name = recipe.data.chat_template
    if name is None:
        return GivenTemplate({}, [], [])
    if name == CHATML:
        return given_templates.chatml(tokenizer)
    if lender is None:
        return given_templates.from_file(tokenizer, source.tokenizer_folder, recipe.data)
    try:
        if not has_tokenizer(lender):
            raise InputError("it holds no tokenizer. Name a chat model's folder or hub id, or a Jinja file.")
        given = given_templates.borrowed(load_tokenizer(lender, source.with_code), lender, tokenizer)
    except InputError as error:
        raise InputError(f"data.chat_template: {name} cannot lend its template: {error}") from error
    # A run's own copy of its template is a file, and has been fitted already.
    return given if template_file(recipe.data) is None else replace(given, sources={})


def _can_learn_tokens(source: ModelSource, recipe: Recipe) -> bool:
    """Whether the embedding and the head can get another row, and train it."""
    try:
        growing_settings(source.config, vocab_size_of(source.config) + 1)
    except InputError:
        return False
    if not recipe.model.freeze:
        return True
    model = build_on_meta(source.config)
    Freeze(tuple(recipe.model.freeze)).apply(model)
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return all(table.weight.requires_grad for table in tables if table is not None)


def _as_the_run_tokenized(source: ModelSource) -> ModelSource:
    """The files that a run has saved may have the template's terminator for their EOS, which its data did not."""
    if not source.is_saved_copy:
        return source
    files, eos = take_eos_in_training(read_auxiliary_files(source))
    return source if eos is None else _with_files(source, with_eos(files, eos))


def _with_files(source: ModelSource, files: Files) -> ModelSource:
    try:
        folder = scratch_folder()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise DiskError("The changed tokenizer was not written to the temporary folder (TMPDIR)", error) from error
    return replace(source, changed_files=folder)


def _with_rows(source: ModelSource, ids: dict[str, int], old_ids: set[int], report: Report) -> ModelSource:
    """The source, with room for the added tokens. An ordinary word that became one keeps its trained rows."""
    before = vocab_size_of(source.config)
    size = max(ids.values()) + 1
    if source.adapter is not None and size > before:
        raise InputError(
            f"The recipe adds {max(ids, key=ids.__getitem__)}, for which the adapter in {source.adapter.folder} has no "
            "row. Merge it with `megatrain convert`, and start from the result."
        )
    source = with_room_for(source, size)
    room = f"The vocabulary grows from {before:,} to {size:,}" if size > before else "The embedding has rows to spare"
    report(Notice(f"Added {counted(len(ids), 'token')} to the tokenizer: {some(list(ids))}. {room}."))
    return replace(source, added_ids=tuple(sorted(set(ids.values()) - old_ids)))
