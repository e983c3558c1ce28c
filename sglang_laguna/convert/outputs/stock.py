"""The layout of `--bpw`: an ordinary checkpoint whose encoded matrices have exllamav3's tensors.

Encoded matrices wait in the work folder, under names that say all that they depend on besides the
calibration. So another plan on that folder encodes only the rates that it lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from sglang_laguna.checkpoint.description import quantization_config
from sglang_laguna.checkpoint.float4 import hot_expert_bytes
from sglang_laguna.checkpoint.markers import (
    CONFIG_KEY,
    EXPERTS_ONLY_VERSION,
    PACKED_LINEARS_VERSION,
    PAIR_VERSION,
)
from sglang_laguna.checkpoint.trellis import trellis_tensors
from sglang_laguna.convert.jobs import Job, expert_job
from sglang_laguna.convert.linears import nearest_sparse_layer
from sglang_laguna.convert.outputs.description import portable_files
from sglang_laguna.convert.outputs.output import Output, Shard, Tensors
from sglang_laguna.convert.quantizers.trellis import cut_outputs
from sglang_laguna.convert.sources.expert import Side
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages.hot import hot_tensors
from sglang_laguna.convert.stages.plan_rates import fixed_bits
from sglang_laguna.convert.work.provenance import read_provenance
from sglang_laguna.convert.work.records import read_trellis, write_trellis
from sglang_laguna.formats.codebooks import MUL1, PAIR
from sglang_laguna.formats.encodings import NVFP4
from sglang_laguna.formats.exl3 import Exl3Matrix

SHARD_BYTES = 3 * 10**9


class _Part(NamedTuple):
    """Tensors that stay together in one shard."""

    layer: int
    nbytes: int
    tensors: Callable[[], Tensors]
    is_encoded: bool = False


class StockOutput(Output):
    @property
    def encoded_folder(self) -> Path:
        return self.work.folder

    def expert_jobs(self, layer: int) -> list[Job]:
        split = self.work.layer(layer).split()
        return [
            expert_job(
                self.spec, layer, expert, (side,), encoding, expert not in split.uncalibrated
            )
            for n, expert in enumerate(split.tail)
            for side in Side
            for encoding in [self.settings.encoding(split.rates[side][n])]
        ]

    def path(self, job: Job) -> Path:
        files = self.work.layer(nearest_sparse_layer(self.spec, job.layer))
        return files.encoded_folder / f"{_name(job)}.safetensors"

    def write(self, job: Job, matrices: list[Exl3Matrix]) -> None:
        write_trellis(self.path(job), matrices[0], self._origin(job))

    def check(self, job: Job) -> None:
        self._read(job)

    def shards(self, source: Source) -> list[Shard]:
        groups: list[list[_Part]] = [[]]
        size = 0
        for part in self._parts(source):
            if size and size + part.nbytes > SHARD_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(part)
            size += part.nbytes
        return [
            Shard(
                self.shard_path(number, len(groups)),
                parts[0].layer,
                partial(_joined, parts),
                tuple({part.layer for part in parts if part.is_encoded}),
            )
            for number, parts in enumerate(groups)
        ]

    def describe(self, source: Source) -> dict[str, dict[str, Any]]:
        config = portable_files(source)["config.json"]
        raw = quantization_config(config) or source.raw_quantization
        (config.get("text_config") or {}).pop("quantization_config", None)
        config["quantization_config"] = {
            "quant_method": "exl3",
            **self._scope(),
            "bits": round(self.mean_bits(source), 4),
            "codebook": (PAIR if self._has_pairs else MUL1).name,
        }
        if raw:
            config["quantization_config"]["non_routed_quantization"] = raw
        provenance = read_provenance(self.work)
        config[CONFIG_KEY] = {
            "format_version": self._format_version,
            "conversion_id": self.work.conversion_id(),
            "source": {
                "name": provenance.name,
                "revision": provenance.revision,
                "digest": provenance.digest,
            },
            "settings": asdict(self.settings),
            "calibration": self.calibration_record(),
        }
        return {"config.json": config}

    def mean_bits(self, source: Source) -> float:
        """Over the routed experts of every layer, with padding but without the scale vectors."""
        spec = self.spec
        total = sum(fixed_bits(source, self.settings).values()) * spec.num_experts
        for layer in self.settings.split_layers(spec):
            total += len(self.work.layer(layer).split().hot) * (source.float4(layer) or NVFP4).bits
            rates = sum(len(job.matrices) * job.encoding.bits for job in self.expert_jobs(layer))
            total += rates / len(spec.projections) * spec.padding
        return total / (len(spec.sparse_layers) * spec.num_experts)

    @cached_property
    def _has_pairs(self) -> bool:
        experts = (
            job for n in self.settings.split_layers(self.spec) for job in self.expert_jobs(n)
        )
        jobs = chain(experts, (linear.job for linear in self.linears))
        return any(job.encoding.codebook == PAIR for job in jobs)

    @property
    def _format_version(self) -> int:
        if self._has_pairs:
            return PAIR_VERSION
        return PACKED_LINEARS_VERSION if self.linears else EXPERTS_ONLY_VERSION

    def _scope(self) -> dict[str, Any]:
        if not self.linears:
            return {"scope": "routed_experts_only"}
        last = self.linears[-1]
        return {"head_bits": last.bits} if last.layer == self.spec.num_layers else {}

    def _parts(self, source: Source) -> Iterator[_Part]:
        for layer, names in enumerate(self.unchanged(source)):
            owner = nearest_sparse_layer(self.spec, layer)
            for name in sorted(names):
                yield _Part(owner, source.nbytes([name]), partial(self._copied, source, name))
            for job in (it.job for it in self.linears if it.layer == layer):
                yield _Part(owner, job.nbytes, partial(self._tensors, source, job), True)
            if layer in self.converted:
                if hot := self.work.layer(layer).split().hot:
                    size = len(hot) * hot_expert_bytes(self.spec)
                    yield _Part(layer, size, partial(hot_tensors, source, self.work, layer))
                if self.spec.family.biased:
                    size = source.nbytes(
                        it for it in source.expert_names[layer] if it.endswith("bias")
                    )
                    yield _Part(layer, size, partial(source.expert_biases, layer))
                for job in self.expert_jobs(layer):
                    yield _Part(layer, job.nbytes, partial(self._tensors, source, job), True)

    def _tensors(self, source: Source, job: Job) -> Tensors:
        stack, tensors = cut_outputs(self._read(job), len(job.matrices)), Tensors()
        for number, matrix in enumerate(job.named_as(source.spec).matrices):
            tensors |= self._stored(source, matrix.module, stack[number])
        return tensors

    def _stored(self, source: Source, module: str, matrix: Exl3Matrix) -> Tensors:
        return trellis_tensors(module, matrix)

    def _copied(self, source: Source, name: str) -> Tensors:
        return {name: source.base.read(name)}

    def _read(self, job: Job) -> Exl3Matrix:
        return read_trellis(self.path(job), self._origin(job), job.encoding.codebook)

    def _origin(self, job: Job) -> str:
        layer = f"{job.layer}-" if job.sides else ""  # a module's name has its layer
        return f"{self.work.calibration_id()}-{layer}{_name(job)}"


def _name(job: Job) -> str:
    if not job.sides:  # a tensor's name comes from a stranger's file, so it must not become a path
        return f"{quote(job.name, safe='')}-{job.encoding}"
    kind = "" if job.calibrated else "-uncalibrated"
    return f"expert-{job.expert:03d}-{job.sides[0]}-{job.encoding}{kind}"


def _joined(parts: list[_Part]) -> Tensors:
    return {name: tensor for part in parts for name, tensor in part.tensors().items()}
