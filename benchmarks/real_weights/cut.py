"""Cut Granite MoE down to its first layer, and to the embedding rows that a text uses."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, save_tensors, write_json

WEIGHTS, TEXT = "model.safetensors", "text.json"
EMBEDDING = "model.embed_tokens.weight"
VOCABULARY = 512


def cut_model(source: Path, text: str, out: Path) -> None:
    """The text is kept up to the token that would overfill the cut's vocabulary."""
    config = read_json(source / "config.json")
    if config.get("model_type") != "granitemoe" or not (source / WEIGHTS).is_file():
        raise LagunaError(f"{source} is not a Granite MoE model in one {WEIGHTS}.")
    rows: dict[int, int] = {}
    tokens = []
    for token in Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids:
        if token not in rows and len(rows) == VOCABULARY:
            break
        tokens.append(rows.setdefault(token, len(rows)))
    if len(rows) < VOCABULARY:
        raise LagunaError(f"The text has {len(rows)} distinct tokens, and needs {VOCABULARY}.")

    tensors = {
        name: tensor
        for name, tensor in load_file(source / WEIGHTS).items()
        if ".layers." not in name or ".layers.0." in name
    }
    tensors[EMBEDDING] = tensors[EMBEDDING][torch.tensor(list(rows))]
    sizes = {"num_hidden_layers": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 4096}
    write_json(out / "config.json", config | sizes)
    save_tensors(out / WEIGHTS, tensors)
    write_json(out / TEXT, {"tokens": tokens})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.real_weights.cut", description=__doc__
    )
    parser.add_argument("model", type=Path, help="a folder that holds Granite 3.1 1B")
    parser.add_argument("text", type=Path, help="a UTF-8 text of some thousand words")
    parser.add_argument("out", type=Path, help="a new folder")
    args = parser.parse_args(argv)
    if args.out.exists():
        parser.error(f"{args.out} exists already")
    try:
        cut_model(args.model, args.text.read_text(encoding="utf-8-sig"), args.out)
    except (LagunaError, OSError, UnicodeError) as error:
        parser.error(str(error))
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
