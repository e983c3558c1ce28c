"""The model card of a converted folder."""

from __future__ import annotations

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from sglang_laguna.backend import FLAG
from sglang_laguna.convert.options import Text
from sglang_laguna.convert.outputs.output import Output
from sglang_laguna.convert.settings import PlanSettings, option_name
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages.plan_rates import fixed_bits, layer_weights
from sglang_laguna.convert.work.disk import in_gib
from sglang_laguna.convert.work.provenance import read_provenance
from sglang_laguna.formats.encodings import NVFP4
from sglang_laguna.storage.files import read_bytes, write_bytes
from sglang_laguna.storage.tensor_folder import TensorFolder

CARD_NAME = "README.md"
_EXPERTS, _LINEARS, _HEAD = "Routed experts", "Attention, dense MLPs and shared experts", "Head"
_REST, _DRAFTS = "Embeddings and the rest", "MTP layers"
_INHERITED = ("license", "license_name", "license_link", "pipeline_tag", "language")
_QUALITY = re.compile(r"(?<=<!-- eval -->\n).*?(?=<!-- end of eval -->)", re.DOTALL)
_TEXTS: dict[str | None, str] = {
    Text.MIXED: " of exllamav3's corpus and sglang-laguna's model-written chats",
    Text.CORPUS: " of exllamav3's corpus, with no chats",
    Text.FILE: " of the uploader's own text",
}
_CARD = """\
---
{fields}---

# {name}, quantized

`{name}`{revision}, converted by sglang-laguna. Only {changed} have changed.
The source's licence applies.{licence}

| | |
|---|---|
| Weights on the GPU | About {on_gpu}; the KV cache comes on top |
| Download | {size} |
| Loads in | {engines} |
| Calibration | {tokens:,} tokens{text} |
| Settings | `{options}` |

{parts}
## Serving

With sglang-laguna installed, and this repository's id or folder as `MODEL`:

    sglang-laguna fit MODEL --gpu-gib 24   # does it fit? Downloads no weights
    sglang serve --model-path MODEL {flag}

## Quality

<!-- eval -->
Not measured. `sglang-laguna eval MODEL --reference SOURCE` writes its result here.
<!-- end of eval -->
"""
_MEASURED = """\
From `sglang-laguna eval`, against the source, on text that calibration leaves out. The KL
divergence is in nats a token, with its standard error; less is better.

"""


def write_card(source: Source, output: Output, nbytes: int) -> None:
    """`nbytes` counts the files of weights."""
    provenance, fields = read_provenance(output.work), _inherited_fields(source.folder)
    fields |= {"base_model": provenance.name, "base_model_relation": "quantized"}
    fields["tags"] = ["sglang-laguna"]
    sizes = _sizes(source, output)
    card = _CARD.format(
        fields=yaml.safe_dump(fields, sort_keys=False, allow_unicode=True),
        name=_inert(provenance.name),
        revision=f" at `{_inert(provenance.revision)}`" if provenance.revision else "",
        licence="" if "license" in fields else " None could be read from its card.",
        changed="the routed experts" + " and the linear layers" * bool(output.linears),
        on_gpu=in_gib(sizes.total() - sizes[_DRAFTS]) + ", without MTP" * bool(sizes[_DRAFTS]),
        size=in_gib(nbytes),
        engines="; ".join(["SGLang, with sglang-laguna", *output.other_engines()]),
        tokens=output.work.calibration().tokens,
        text=_TEXTS.get(provenance.text, ""),
        options=" ".join(_options(output.settings)),
        parts=_markdown(_parts(source, output, sizes)),
        flag=FLAG,
    )
    write_bytes(output.out / CARD_NAME, card.encode())


def record_quality(folder: Path, table: list[list[str]]) -> Path | None:
    """Returns the card, unless it is not ours to change, or no longer has a place for this."""
    path = folder / CARD_NAME
    if path.is_symlink() or not path.is_file():  # the hub's cache has links
        return None
    card = read_bytes(path).decode(errors="surrogateescape")
    card, found = _QUALITY.subn(lambda _: _MEASURED + _markdown(table), card, 1)
    if found:
        write_bytes(path, card.encode(errors="surrogateescape"))
    return path if found else None


def _sizes(source: Source, output: Output) -> Counter[str]:
    tensors, encoded = TensorFolder(output.out), {it.module: it for it in output.linears}
    sizes = Counter({_EXPERTS: sum(path.stat().st_size for path in output.files())})
    for name in tensors.names:
        part = _REST
        if source.spec.is_draft(name):
            part = _DRAFTS
        elif source.expert_layer(name) is not None:
            part = _EXPERTS
        elif linear := encoded.get(name.rpartition(".")[0]):
            part = _HEAD if linear.layer == source.spec.num_layers else _LINEARS
        sizes[part] += tensors.info(name).nbytes
    return sizes


def _parts(source: Source, output: Output, sizes: Counter[str]) -> list[list[str]]:
    spec, weights = source.spec, defaultdict[str, Counter[float]](Counter)
    for bits in fixed_bits(source, output.settings).values():
        weights[_EXPERTS][bits] += layer_weights(spec)
    for layer in output.settings.split_layers(spec):
        hot = len(output.work.layer(layer).split().hot) / spec.num_experts
        weights[_EXPERTS][(source.float4(layer) or NVFP4).bits] += int(hot * layer_weights(spec))
    for job in (job for layer in spec.sparse_layers for job in output.jobs(layer)):
        part = _EXPERTS if job.sides else _HEAD if job.layer == spec.num_layers else _LINEARS
        weights[part][job.encoding.bits] += sum(it.outputs * it.inputs for it in job.matrices)
    parts = (it for it in (_EXPERTS, _LINEARS, _HEAD, _REST, _DRAFTS) if sizes[it])
    lines = [[part, _rates(+weights[part]), in_gib(sizes[part])] for part in parts]
    return [["Part", "Bits a weight", "Size"], *lines]


def _rates(weights: Counter[float]) -> str:
    if len(weights) < 2:
        return f"{min(weights):.3g}" if weights else "As in the source"
    mean = statistics.fmean(weights.keys(), list(weights.values()))
    shares = (f"{weights[bits] / weights.total():.1%} at {bits:.3g}" for bits in sorted(weights))
    return f"{mean:.4g}: {', '.join(shares)}"


def _markdown(lines: list[list[str]]) -> str:
    heading, *rest = lines
    return "".join(f"| {' | '.join(it)} |\n" for it in (heading, ["---"] * len(heading), *rest))


def _inherited_fields(folder: Path) -> dict[str, Any]:
    """Each is a text or a list of texts, even if it looks like a number or a truth value."""
    try:
        text = (folder / CARD_NAME).read_text(encoding="utf-8-sig", errors="replace")
        block = REGEX_YAML_BLOCK.search(text)
        found = yaml.load(block[2], yaml.BaseLoader) if block else None
    except (OSError, RecursionError, yaml.YAMLError):
        return {}
    given = {name: found.get(name) for name in _INHERITED} if isinstance(found, dict) else {}
    return {name: value for name, value in given.items() if value and _is_text(value)}


def _is_text(value: object) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _inert(name: str) -> str:
    """Without anything that Markdown or HTML would act on."""
    return re.sub(r"[^\w./ -]", "-", name)


def _options(settings: PlanSettings) -> Iterator[str]:
    for name, value in asdict(settings.options()).items():
        option = option_name(name)
        if isinstance(value, bool):
            yield f"--{option}" if value else f"--no-{option}"
        elif value is not None:
            yield f"--{option} {value}"
