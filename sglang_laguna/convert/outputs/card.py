"""The model card of a converted folder."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from sglang_laguna.backend import FLAG
from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.outputs.output import Output
from sglang_laguna.convert.settings import PlanSettings
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.disk import in_gib
from sglang_laguna.convert.work.provenance import read_provenance
from sglang_laguna.storage.files import replacing

CARD_NAME = "README.md"
_INHERITED = ("license", "license_name", "license_link", "pipeline_tag", "language")
_CARD = """\
---
{fields}---

# {name}, quantized

`{name}`{revision}, converted by sglang-laguna. Only {changed} have changed.
The source's licence applies.{licence}

| | |
|---|---|
| Settings | `{options}` |
| Calibration | {tokens:,} tokens |
| Linear layers | {linears} |
| Size of the weights | {size} |

With sglang-laguna installed, and this repository's id or folder as `MODEL`:

    sglang serve --model-path MODEL {flag}
"""


def write_card(source: Source, output: Output, nbytes: int) -> None:
    provenance, fields = read_provenance(output.work), _inherited_fields(source.folder)
    fields |= {"base_model": provenance.name, "base_model_relation": "quantized"}
    fields["tags"] = ["sglang-laguna"]
    card = _CARD.format(
        fields=yaml.safe_dump(fields, sort_keys=False, allow_unicode=True),
        name=_inert(provenance.name),
        revision=f" at `{_inert(provenance.revision)}`" if provenance.revision else "",
        licence="" if "license" in fields else " None could be read from its card.",
        options=" ".join(_options(output.settings)),
        tokens=output.work.calibration().tokens,
        changed="the routed experts" + " and the linear layers" * bool(output.linears),
        linears=_rates(output.linears) or "as in the source",
        size=in_gib(nbytes),
        flag=FLAG,
    )
    with replacing(output.out / CARD_NAME) as partial:
        partial.write_text(card, encoding="utf-8")


def _rates(linears: list[Linear]) -> str:
    counts = Counter(linear.bits for linear in linears)
    return " and ".join(f"{count} at {bits} bits" for bits, count in sorted(counts.items()))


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
        option = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{option}" if value else f"--no-{option}"
        elif value is not None:
            yield f"--{option} {value}"
