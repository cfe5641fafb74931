"""Whether a teacher suits the student and the data, and what the two models must have in common."""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from transformers import PreTrainedConfig

from megatrain_cli.core.buffers import SHARD_SIZE
from megatrain_cli.core.expert_groups import group_choices
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.load import Data
from megatrain_cli.data.tokenizer.load import has_tokenizer, load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.models.config_settings import reach_of, without_dropout
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.source.auxiliary_files import read_auxiliary_files, with_stop_ids
from megatrain_cli.models.source.config import ModelSource
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.quantities import counted, some
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.selfcheck.check import Request, choose_execution
from megatrain_cli.setup.fixed_model import FixedModel
from megatrain_cli.setup.teacher import Teacher, about_the_teacher


def check_tokenizers(student: ModelSource, teacher: ModelSource, report: Report) -> None:
    """Refuses two models to which an id means different tokens. The student's has the recipe's added tokens."""
    sources = {"student": student, "teacher": teacher}
    if lacking := [role for role, source in sources.items() if not has_tokenizer(source.tokenizer_folder)]:
        lack = f"The {lacking[0]} has no tokenizer" if len(lacking) == 1 else "Neither model has a tokenizer"
        text = f"{lack}, so it is not checked that an id means the same to the student and the teacher."
        report(Notice(text, warning=len(lacking) == 1))
        return
    with about_the_teacher():
        theirs = load_tokenizer(teacher.tokenizer_folder, teacher.with_code).get_vocab()
    ours = load_tokenizer(student.tokenizer_folder, student.with_code).get_vocab()
    differing = {token for token, _ in ours.items() ^ theirs.items()}
    if not differing:
        return
    ids_in_either = theirs | ours
    token = min(differing, key=lambda token: (ids_in_either[token], token))
    to_student, to_teacher = (f"id {ids[token]}" if token in ids else "unknown" for ids in (ours, theirs))
    fix = "Choose a teacher and a student with the same tokenizer, as those of one family usually have."
    if ours.items() <= theirs.items():
        fix = "Give the student the tokens that it lacks with model.add_tokens, in the order of the teacher's ids."
    elif student.added_ids and theirs.items() <= ours.items():
        fix = "The teacher knows nothing of tokens that model.add_tokens or data.chat_template adds. Do without them."
    raise InputError(
        f"The student's and the teacher's tokenizers differ in {counted(len(differing), 'token')}: "
        f"{json.dumps(token, ensure_ascii=False)} is {to_student} to the student, and {to_teacher} to the teacher. "
        f"{fix}"
    )


def warn_of_another_template(
    student: ModelSource, teacher: ModelSource, settings: DataSettings, examples: Examples, report: Report
) -> None:
    """The student's template makes the tokens that both read. A recipe that chooses how is taken at its word."""
    are_documents = examples.summary.trained_tokens >= len(examples.input_ids) - len(examples)
    if settings.chat_template is not None or settings.prompt_style == "plain" or are_documents:
        return
    theirs = has_tokenizer(student.tokenizer_folder) and _rendered_chat(teacher, settings)
    if theirs and theirs != _rendered_chat(student, settings):
        text = (
            "The teacher's chat template is not the student's, so the teacher may read prompts in a form that it was "
            f"not trained on. To give both the teacher's, set data.chat_template={teacher.template_lender}."
        )
        report(Notice(text, warning=True))


def _rendered_chat(source: ModelSource, settings: DataSettings) -> str:
    """What the model's own template makes of a question. Empty if it has none."""
    with suppress(InputError):
        tokenizer = load_tokenizer(source.tokenizer_folder, source.with_code)
        template = ChatTemplate(tokenizer, source.tokenizer_folder, replace(settings, template_arguments={}))
        return template.try_render([{"role": "user", "content": "Why?"}], [], as_prompt=True)
    return ""


def with_teachers_stop_ids(
    files: dict[str, bytes], student: ModelSource, teacher: ModelSource, report: Report
) -> dict[str, bytes]:
    """The student's files. It learns to end an answer with the teacher's token, and so must stop at that."""
    ours = StopTokens(student, files)
    with about_the_teacher():
        theirs = StopTokens(teacher, read_auxiliary_files(teacher))
    published = StopTokens(student, read_auxiliary_files(student)).stop_ids  # some may have been dropped on purpose
    lacking = sorted(theirs.stop_ids.intersection(ours.special_tokens) - ours.stop_ids - published)
    if not lacking:
        return files
    tokens = some([ours.special_tokens[stop_id] for stop_id in lacking])
    report(Notice(f"The teacher stops at {tokens}, so the student now does too."))
    return with_stop_ids(files, [*sorted(ours.stop_ids), *lacking], student)


def set_up_teacher(
    model: FixedModel,
    student: tuple[PreTrainedConfig, ModelLayout, ExecutionConfig],
    request: Request,
    data: Data,
    device: torch.device,
    report: Report,
) -> tuple[Teacher, ExecutionConfig]:
    """The teacher, and the student's way of running. They share micro-batches and shards, so both must allow those.

    `request` is what the self-check was asked of the student, and `student` ends with its answer.
    """
    student_config, student_layout, ours = student
    config = without_dropout(model.source.config)
    with about_the_teacher():
        layout = StreamedModel(config, torch.device("cpu"), ExecutionConfig(transforms=model.transforms)).layout
    for split in data.splits:
        _check_rows(split, request.longest_example - data.longest, config, layout.vocab_size)
    is_large = any(table.height * table.width > SHARD_SIZE for table in layout.tables)
    shared = replace(request, shards_vocabulary=request.shards_vocabulary or is_large)
    asked = replace(shared, packing=ours.packing, transforms=model.transforms, fp8=False)  # its answers are exact
    with about_the_teacher():
        theirs = choose_execution(config, layout, replace(asked, shards_experts=bool(group_choices(layout))))
    for text in theirs.costs(asked_for_packing=ours.packing):
        report(Notice(text.replace("This model", "The teacher").replace("this model", "the teacher")))
    if shared != request or theirs.packing != ours.packing:
        ours = choose_execution(student_config, student_layout, replace(shared, packing=theirs.packing))
    have_tables = all(any(table.is_head for table in each.tables) for each in (student_layout, layout))
    of_teacher = theirs.why_not_chunked and theirs.why_not_chunked.replace("this model's", "the teacher's")
    ours = replace(
        ours,
        balancing=False,
        padding=ours.padding and theirs.padding,
        why_not_chunked=ours.why_not_chunked or of_teacher,
        shards_vocabulary=ours.shards_vocabulary and theirs.shards_vocabulary and have_tables,
    )
    return Teacher(model, replace(theirs, balancing=False, only_generates=True), device), ours


def _check_rows(examples: Examples, new_tokens: int, config: PreTrainedConfig, vocab_size: int) -> None:
    """Refuses an example that the teacher cannot read. Sampling may add `new_tokens` to each."""
    if examples.summary.distinct_ids[-1] >= vocab_size:
        first = int(np.argmax(examples.input_ids >= vocab_size))
        raise InputError(
            f"{examples.place(int(np.searchsorted(examples.offsets, first, 'right')) - 1)}: the id "
            f"{examples.input_ids[first]} is outside the teacher's vocabulary of {vocab_size:,}. Remove that token."
        )
    positions = reach_of(config).positions
    longest = int(examples.lengths.argmax())
    length = int(examples.lengths[longest]) + new_tokens
    if positions is not None and length > positions:
        what = "this prompt and objective.max_new_tokens make" if new_tokens else "this example has"
        ways = ["lower objective.max_new_tokens"] if new_tokens else []
        if positions - new_tokens >= 2:
            ways.append(f"set data.max_length to at most {positions - new_tokens}")
        raise InputError(
            f"{examples.place(longest)}: {what} {length:,} tokens, and the teacher has {positions:,} positions. "
            f"{', or '.join(ways).capitalize()}."
        )
