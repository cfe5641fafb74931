"""Small tokenizers of each common kind, trained on the spot."""

import json
import random

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = ["<unk>", "<s>", "</s>"]
WORDS = [
    "the",
    "tide",
    "is",
    "High",
    "at",
    "six",
    "café",
    "cafe\u0301",
    "潮汐",
    "很高",
    "🙂",
    "12",
    "345",
    "it's",
    "==",
]
_DIGITS_IN_THREES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGITS_FROM_THE_RIGHT = r"\d{1,3}(?=(?:\d{3})*\b)"
_BYTE_LEVEL_SPLITS = {"gpt2": None, "llama3": _DIGITS_IN_THREES, "cohere": _DIGITS_FROM_THE_RIGHT}
KINDS = [*_BYTE_LEVEL_SPLITS, "llama2", "mistral", "unigram", "wordpiece"]


def random_text(seed, length, gaps=(" ", " ", " ", "  ", "\n", ".\n\n", "")):
    rng = random.Random(seed)
    return "".join(rng.choice(WORDS) + rng.choice(gaps) for _ in range(length // 2))[:length]


def small_tokenizer(kind):
    options = {"vocab_size": 320, "special_tokens": SPECIAL, "show_progress": False}
    if kind in _BYTE_LEVEL_SPLITS:
        tokenizer = Tokenizer(models.BPE())
        pattern = _BYTE_LEVEL_SPLITS[kind]
        steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)]
        if pattern is not None:
            steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps) if pattern else steps[0]
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**options)
    elif kind == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
        if kind == "llama2":
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace()
        trainer = trainers.BpeTrainer(**options)
    corpus = [random_text(seed, 40) for seed in range(60)] + ["a" * 16, " " * 16, "7" * 9] * 20
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def write_tokenizer(folder, kind, tokenizer_class="PreTrainedTokenizerFast", model_type="llama"):
    """Returns the tokenizer as its tokenizer.json defines it."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = small_tokenizer(kind)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": tokenizer_class, "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return tokenizer
