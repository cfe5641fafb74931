"""A long text is tokenized a window at a time, and gets the tokens of the whole."""

import random
import tracemalloc

import pytest
from transformers import PreTrainedTokenizerFast

from megatrain_cli.data import examples as examples_module
from megatrain_cli.data.encoders import long_texts
from megatrain_cli.data.encoders.long_texts import token_ids, tokens_with_offsets
from megatrain_cli.data.pipeline import batches
from megatrain_cli.data.pipeline.tokenize import tokenize
from megatrain_cli.data.readers import text_rows
from megatrain_cli.data.tokenizer.load import load_tokenizer
from tests.support.data.chat_fixtures import write_jsonl
from tests.support.data.data_loading import listed, load
from tests.support.data.small_tokenizers import KINDS, random_text, small_tokenizer, write_tokenizer

WINDOW = 600
TEXTS = {
    "prose": random_text(1, 5000),
    "no spaces": random_text(2, 5000, gaps=[""]),
    "one letter": "b" + "a" * 3001,
    "digits": "x" + "7" * 3001,
    "spaces": "the" + " " * 3001 + "tide",
    "special tokens": random_text(3, 5000, gaps=[" ", "</s>", "<s> ", "\n"]),
}


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(long_texts, "WINDOW_CHARACTERS", WINDOW)
    monkeypatch.setattr(long_texts, "_SEAM_CHARACTERS", 64)
    monkeypatch.setattr(long_texts, "_STARTS_TRIED", 32)


def watch_lengths(monkeypatch):
    """The length of each text that any tokenizer is given from now on."""
    lengths = []
    call = PreTrainedTokenizerFast.__call__

    def watched(self, texts, **options):
        lengths.extend(map(len, [texts] if isinstance(texts, str) else texts))
        return call(self, texts, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", watched)
    return lengths


def patchwork(seed):
    rng = random.Random(seed)
    return "".join(rng.choice(list(TEXTS.values()))[rng.randrange(9) : rng.randrange(400)] for _ in range(15))


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_are_those_of_the_whole_text(small_windows, kind):
    whole = small_tokenizer(kind)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=whole)
    texts = ["short", *TEXTS.values(), *map(patchwork, range(10)), ""]
    assert [ids.tolist() for ids in token_ids(tokenizer, texts, add_special_tokens=True)] == [
        whole.encode(text).ids for text in texts
    ]
    for text, tokens in zip(texts, tokens_with_offsets(tokenizer, texts), strict=True):
        expected = whole.encode(text, add_special_tokens=False)
        assert tokens.ids.tolist() == expected.ids
        assert list(map(tuple, tokens.offsets.tolist())) == expected.offsets


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "mistral"])
def test_the_window_stays_small_whatever_the_text(small_windows, monkeypatch, kind):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=small_tokenizer(kind))
    lengths = watch_lengths(monkeypatch)
    token_ids(tokenizer, list(TEXTS.values()))
    assert max(lengths) == WINDOW


def test_a_long_file_never_reaches_the_tokenizer_whole(tmp_path, monkeypatch):
    whole = write_tokenizer(tmp_path, "llama3")
    text = random_text(0, 150_000).strip()
    (tmp_path / "book.txt").write_text(text)
    lengths = watch_lengths(monkeypatch)
    examples = load(tmp_path / "book.txt", tmp_path).train
    assert examples.input_ids.tolist() == [*whole.encode(text).ids, load_tokenizer(tmp_path).eos_token_id]
    assert max(lengths) <= 2**16


@pytest.mark.parametrize("kind", KINDS)
def test_a_spooled_document_equals_one_in_memory(tmp_path, small_windows, monkeypatch, kind):
    """JSON rows are never spooled."""
    write_tokenizer(tmp_path, kind)
    monkeypatch.setattr(text_rows, "LONGEST_IN_MEMORY", 1000)
    monkeypatch.setattr(text_rows, "_OPENING_CHARACTERS", 10)
    monkeypatch.setattr(text_rows, "_BLOCK_CHARACTERS", 300)
    texts = [patchwork(seed).replace("\n", " ") for seed in range(3)]
    texts += ["short", " " * 50 + TEXTS["digits"], f"<s>{TEXTS['one letter']} é😀</s></s>  "]
    (tmp_path / "book.txt").write_text("\n".join(texts) + "\n\n")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    settings = {"text_rows": "line", "max_length": 64}
    assert listed(load(tmp_path / "book.txt", tmp_path, **settings).train) == listed(
        load(rows, tmp_path, **settings).train
    )


def test_a_spooled_text_that_is_no_document_is_read_whole(tmp_path, monkeypatch):
    whole = write_tokenizer(tmp_path, "llama3")
    monkeypatch.setattr(text_rows, "LONGEST_IN_MEMORY", 100)
    monkeypatch.setattr(text_rows, "_OPENING_CHARACTERS", 10)
    text = random_text(0, 500, gaps=[" "]).strip()
    (tmp_path / "prompt.txt").write_text(text)
    examples = load(tmp_path / "prompt.txt", tmp_path, objective="grpo", format="prompt").train
    assert examples.input_ids.tolist() == whole.encode(text).ids


@pytest.mark.parametrize("gaps", [[" ", "\n"], [" "]], ids=["lines", "one line"])
def test_memory_does_not_grow_with_a_document(tmp_path, monkeypatch, gaps):
    """Every buffer is made small, so that a short file is many times their size."""
    write_tokenizer(tmp_path, "llama3")
    monkeypatch.setattr(long_texts, "WINDOW_CHARACTERS", 2**13)
    monkeypatch.setattr(text_rows, "LONGEST_IN_MEMORY", 2**13)
    monkeypatch.setattr(text_rows, "_OPENING_CHARACTERS", 2**10)
    monkeypatch.setattr(text_rows, "_BLOCK_CHARACTERS", 2**12)
    monkeypatch.setattr(examples_module, "BLOCK_ITEMS", 2**12)
    monkeypatch.setattr(examples_module, "_BUFFER_BYTES", 2**14)

    monkeypatch.setattr(batches, "_BATCH_CHARACTERS", 2**13)
    peaks = []

    def traced(*arguments):
        tracemalloc.start()
        try:
            return tokenize(*arguments)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr("megatrain_cli.data.load.tokenize", traced)
    monkeypatch.setattr("megatrain_cli.data.tokenizer.load.tokenizer_digest", str)  # its buffer would hide the rest
    for repeats in (2, 8, 33):  # the first also loads the tokenizer
        (tmp_path / "book.txt").write_text(random_text(0, 10_000, gaps=gaps) * repeats)
        load(tmp_path / "book.txt", tmp_path)
    assert peaks[2] - peaks[1] < 100_000, f"a byte for each further character would be 250,000: {peaks}"


def test_nor_does_a_long_completion(tmp_path, monkeypatch):
    whole = write_tokenizer(tmp_path, "llama3")
    completion = " " + random_text(0, 150_000)
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "the", "completion": completion}])
    lengths = watch_lengths(monkeypatch)
    examples = load(path, tmp_path, max_length=100, too_long="truncate").train
    assert examples.input_ids.tolist() == whole.encode("the" + completion).ids[:100]
    assert max(lengths) <= 2**16
