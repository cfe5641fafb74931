"""The token cache: when it serves, when it must not, and what may happen to its folder."""

import fcntl
import hashlib
import os
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import numpy as np
import psutil
import pytest
import xxhash

from megatrain_cli import data as data_package
from megatrain_cli.data import examples as examples_module
from megatrain_cli.data import load as loading
from megatrain_cli.data.cache import key, token_cache
from megatrain_cli.data.cache.token_cache import write_entry
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.tokenizer.load import special_tokens_used
from megatrain_cli.errors import InputError
from tests.support.data.chat_fixtures import CHATML, QWEN2, chat, write_jsonl, write_tiny_tokenizer
from tests.support.data.data_loading import listed, load, notices, numbered_rows

ROWS = [{"messages": chat("Hi", f"Yes {n}"), "id": n} for n in range(5)] + [{"messages": chat("Hi")}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/tokens"


@pytest.fixture
def model(tmp_path):
    write_tiny_tokenizer(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def builds(monkeypatch):
    """Grows by one each time that rows are tokenized."""
    builds = []
    tokenize = loading.tokenize
    monkeypatch.setattr(loading, "tokenize", lambda *arguments: builds.append(1) or tokenize(*arguments))
    return builds


@pytest.mark.parametrize("fraction", [0, 0.4])
def test_a_second_start_says_and_gives_the_same_without_tokenizing(path, model, builds, fraction, monkeypatch):
    said = [], []
    first = load(path, model, said[0], eval_fraction=fraction)
    with monkeypatch.context() as patch:
        patch.delattr(examples_module, "take")  # by which every pass over the tokens reads them
        second = load(path, model, said[1], eval_fraction=fraction)
        hashes = [split.hashes.tolist() for split in second.splits]
    assert hashes == [
        [xxhash.xxh3_64_intdigest(split[n].input_ids.data) for n in range(len(split))] for split in first.splits
    ]
    assert listed(first.train) == listed(second.train)
    assert first.train.summary.fingerprint == second.train.summary.fingerprint
    assert notices(said[0]) == notices(said[1])
    assert notices(said[0], only_warnings=True) == notices(said[1], only_warnings=True) != []
    load(path, model, eval_fraction=0.2, seed=3, shuffle=False, packing=False)
    assert len(builds) == 1


def test_large_data_is_hashed_once_until_it_is_written_to(path, model, builds, monkeypatch):
    hashed = []
    digest_of = key.digest_of
    monkeypatch.setattr(key, "digest_of", lambda *arguments: hashed.append(1) or digest_of(*arguments))
    monkeypatch.setattr(key, "_BYTES_WORTH_REMEMBERING", 0)

    def counts_after_two_starts(tick):
        monkeypatch.setattr(key, "_CLOCK_TICK", tick)
        load(path, model), load(path, model)
        return len(hashed), len(builds)

    assert counts_after_two_starts(tick=1000) == (2, 1), "the times of a file just written prove nothing"
    assert counts_after_two_starts(tick=0) == (3, 1)
    stat = path.stat()
    path.write_text(path.read_text().replace("Yes", "Yet"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    time.sleep(0.02)
    assert counts_after_two_starts(tick=0) == (4, 2)


def test_whatever_decides_the_tokens_is_in_the_key(path, model, builds, tmp_path):
    def is_built(**settings):
        builds.clear()
        load(path, model, **settings)
        return bool(builds)

    assert is_built()
    for settings in ({"max_length": 99}, {"train_on": "all"}, {"vocab_size": 321}, {"trust_remote_code": True}):
        assert is_built(**settings)
    stat = path.stat()
    path.write_text(path.read_text().replace("Yes", "Yet"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert is_built()
    path.touch()
    assert not is_built()
    for change in ({"chat_template": QWEN2}, {"adds": ["bos"]}, {"eos": "</s>"}):
        write_tiny_tokenizer(model, **change)
        assert is_built()
    (model / "generation_config.json").write_text('{"eos_token_id": [2, 4]}')
    assert is_built()
    for template in (CHATML, QWEN2):
        (tmp_path / "mine.jinja").write_text(template)
        assert is_built(chat_template=tmp_path / "mine.jinja")


def test_the_source_in_every_folder_of_data_is_in_the_key(path, model, builds, tmp_path, monkeypatch):
    package = Path(data_package.__file__).parent
    copy = shutil.copytree(package, tmp_path / "data", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(key, "__file__", copy / Path(key.__file__).relative_to(package))
    monkeypatch.setattr(key, "_code", key._code.__wrapped__)
    load(path, model)
    modules = list(copy.rglob("__init__.py"))
    for module in modules:
        module.write_text("# changed")
        load(path, model)
    assert len(builds) == 1 + len(modules) > 5


def test_a_template_that_prints_the_date_gets_the_recipes(path, model):
    write_tiny_tokenizer(model, "{{ strftime_now('%d %b %Y %H') }}" + CHATML)
    events = []
    dated = [listed(load(path, model, events, template_date=date(2026, 1, day)).train) for day in (2, 1)]
    assert "The chat template takes 2026-01-01 for today (data.template_date)." in notices(events)
    write_tiny_tokenizer(model, "01 Jan 2026 00" + CHATML)
    assert listed(load(path, model).train) == dated[1] != dated[0]


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:70] + bytes([old[70] ^ 1]) + old[71:]]
)
def test_a_damaged_entry_is_made_again(path, model, folder, builds, damage):
    expected = listed(load(path, model).train)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert listed(load(path, model, events := []).train) == expected
    assert "is damaged or cut off" in notices(events)[0]
    load(path, model)
    assert len(builds) == 2


def test_a_planted_entry_runs_no_code(path, model, folder, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    expected = listed(load(path, model).train)
    with next(folder.iterdir()).open("w+b") as file:
        write_entry(file, Planted(), lambda _: print)
    assert listed(load(path, model, events := []).train) == expected
    assert "mkdir has no place in the token cache" in notices(events)[0]
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_cannot_be_made_costs_only_a_warning(path, model, monkeypatch):
    expected = listed(load(path, model, eval_fraction=0.4).train)
    monkeypatch.setenv("MEGATRAIN_CACHE", str(path))
    assert listed(load(path, model, events := [], eval_fraction=0.4).train) == expected
    assert sum("cannot be cached" in text for text in notices(events)) == 1


@pytest.mark.parametrize("room", [0, 1000, 5000])
def test_a_disk_that_fills_up_costs_only_a_warning(tmp_path, folder, monkeypatch, room):
    monkeypatch.setattr(examples_module, "_BUFFER_BYTES", 300)
    path = write_jsonl(tmp_path / "rows.jsonl", rows := numbered_rows(300))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        data = load(path, tmp_path, events := [])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert listed(data.train) == [(row["input_ids"], row["input_ids"]) for row in rows]
    assert sum("cannot be cached" in text for text in notices(events)) == 1
    assert not list(folder.iterdir())


def test_starts_at_the_same_time_leave_one_sound_entry(tmp_path, folder, builds):
    path = write_jsonl(tmp_path / "rows.jsonl", numbered_rows(500))
    events = []
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: listed(load(path, tmp_path, events).train), range(4)))
    builds.clear()
    assert results == [listed(load(path, tmp_path, events).train)] * 4
    assert (len(list(folder.iterdir())), builds, notices(events, only_warnings=True)) == (1, [], [])


def test_only_leftovers_and_idle_or_surplus_entries_are_deleted(path, model, folder, monkeypatch):
    folder.mkdir(parents=True)
    partials = [f"{state}.megatrain-partial" for state in ("killed", "busy", "empty")]
    for name in (*partials, "idle.megatrain-tokens", "notes.txt"):
        (folder / name).write_text("" if name.startswith("empty") else "bytes")
        os.utime(folder / name, (0, 0))
    with (folder / "busy.megatrain-partial").open() as busy:
        fcntl.flock(busy, fcntl.LOCK_EX)
        first = load(path, model)
    (entry,) = folder.glob("*-tokens")
    assert {file.name for file in folder.iterdir()} == {entry.name, "busy.megatrain-partial", "notes.txt"}
    monkeypatch.setattr(token_cache, "_MOST_BYTES", 1)
    second = load(path, model, max_length=999)
    assert not entry.exists()
    assert len(list(folder.glob("*-tokens"))) == 1
    assert listed(first.train) == listed(second.train)


def test_a_file_that_changes_while_it_is_read_is_not_cached(path, model, folder, monkeypatch):
    tokenize = loading.tokenize
    monkeypatch.setattr(loading, "tokenize", lambda *arguments: write_jsonl(path, ROWS[:2]) and tokenize(*arguments))
    with pytest.raises(InputError, match="changed while it was being read"):
        load(path, model)
    assert not list(folder.iterdir())


def test_the_summary_is_that_of_the_whole_arrays(path, model, monkeypatch):
    monkeypatch.setattr(examples_module, "BLOCK_ITEMS", 7)
    examples = load(path, model, train_on="all").train
    arrays = (examples.input_ids, examples.labels, examples.offsets)
    assert examples.summary.fingerprint == hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    assert examples.summary.trained_tokens == len(examples.labels) - len(examples)
    assert special_tokens_used(examples, model, False) == {3: "<|im_start|>", 4: "<|im_end|>"}
    assert special_tokens_used(examples, path.parent, False) == {}


def test_examples_that_have_been_read_do_not_stay_in_memory(tmp_path):
    np.ones(2**24, np.int32).tofile(tmp_path / "ids")
    with (tmp_path / "ids").open("rb") as file:
        ids = examples_module.map_file(file).view(np.int32)
    examples = Examples(ids, ids, np.arange(0, len(ids) + 1, 2**12))
    before = psutil.Process().memory_info().rss
    order = np.random.default_rng(0).permutation(len(examples))
    assert sum(examples[index].labels.sum() for index in order) == len(ids)
    assert psutil.Process().memory_info().rss - before < ids.nbytes / 4
