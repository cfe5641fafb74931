"""The files that go beside the trained weights, with a stop id for each way that the data's answers end."""

from contextlib import suppress

import numpy as np

from megatrain_cli.data.examples import Examples
from megatrain_cli.data.template import read_template
from megatrain_cli.data.template_habits import find_stop_ids
from megatrain_cli.decoding.ending import Ending
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.models.companions import has_chat_template, read_companions, with_stop_ids
from megatrain_cli.models.source import ModelSource
from megatrain_cli.recipe.schema import Recipe


def companions_that_stop(source: ModelSource, recipe: Recipe, examples: Examples, report: Report) -> dict[str, bytes]:
    template, trusted = recipe.data.chat_template, recipe.model.trust_remote_code
    if template is not None:
        files = read_companions(source, read_template(template))
        return with_stop_ids(files, find_stop_ids(source.folder, template, trusted), source)
    files = read_companions(source)
    # A base model may have a template, and stop only at the end of a document.
    if has_chat_template(files):
        with suppress(InputError):  # data that needs the tokenizer or the template has reported their faults
            terminators, known = find_stop_ids(source.folder, None, trusted), Ending(source, files, trusted).stop_ids
            lacking = [own for own in terminators if own not in known]
            if lacking and np.isin(terminators, examples.summary.distinct_ids).any():
                files = with_stop_ids(files, [*sorted(known), *lacking], source)
                report(Notice("The chat template's terminator is not among the model's stop ids, so it is added."))
    return files
