"""Small tokenizers and texts, and a plain reading of batches."""

import json
import random

import numpy as np

from zoo.data.tokenizer_files import byte_files

ALL = slice(None)
MERGES = [("t", "h"), ("th", "e"), ("_", "the"), ("_", "a"), ("a", "n"), ("_", "_"), ("e", "."), ("\n", "\n")]


def added(content, token_id):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": token_id, "content": content, **flags}


def gpt_style():
    """Byte-level BPE with no special tokens."""
    definition = byte_files().definition
    merges = [[part.replace("_", "Ġ").replace("\n", "Ċ") for part in pair] for pair in MERGES]
    vocab = definition["model"]["vocab"] | {"".join(pair): 256 + n for n, pair in enumerate(merges)}
    return definition | {
        "added_tokens": [],
        "pre_tokenizer": definition["pre_tokenizer"] | {"use_regex": True},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def llama_style():
    """SentencePiece BPE: <s> (1) and a space before every text, no split into words, and bytes to fall back on."""
    merges = [[part.replace("_", "▁") for part in pair] for pair in MERGES]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁thean.\n", *map("".join, merges)]
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return byte_files().definition | {
        "added_tokens": [added(piece, n) for n, piece in enumerate(pieces[:3])],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "vocab": {piece: n for n, piece in enumerate(pieces)},
            "merges": merges,
            "unk_token": "<unk>",
            "byte_fallback": True,
        },
    }


def write_tokenizer(folder, definition, **settings):
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def noise(length, seed=0):
    """Text in which no stretch of a dozen characters occurs twice."""
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz  \n", k=length))


def write_text(path, text):
    path.write_bytes(text.encode())
    return str(path)


def jsonl(records):
    return "".join(json.dumps({"text": each} if isinstance(each, str) else each) + "\n" for each in records)


def counted_targets(batches):
    return [target for batch in batches for target in batch.targets[batch.counted].tolist()]


def segment_texts(batches):
    """The bytes of each segment of each row, without end tokens."""
    return [
        bytes(tokens[(segments == segment) & (tokens < 256)].tolist()).decode()
        for batch in batches
        for tokens, segments in zip(batch.tokens, batch.segments, strict=True)
        for segment in np.unique(segments[segments > 0])
    ]
