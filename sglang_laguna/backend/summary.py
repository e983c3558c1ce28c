"""What a worker says of itself when its layers are ready: in a log line, and as a metric."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from sglang.srt.runtime_context import get_disagg, get_observability, get_parallel, get_serving

from sglang_laguna.backend import NAME
from sglang_laguna.backend.linear import packed_weights
from sglang_laguna.backend.linear_source import LinearSource
from sglang_laguna.backend.residence import Residence
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.environment import wants_packed_linears
from sglang_laguna.ops.moe import can_use_int8
from sglang_laguna.ops.settings import wants_int8
from sglang_laguna.units import MIB


def log_fields(
    checkpoint: Checkpoint,
    methods: Sequence[Any],
    mtp: bool,
    rows: int,
    workspace_bytes: int,
    linears: Mapping[str, object],
) -> dict[str, object]:
    """`methods` are the hybrid quant methods of the model, or of its `mtp` layers."""
    spec, layout, role = checkpoint.spec, checkpoint.layout, get_disagg().disaggregation_mode
    layers = [layer for layer in checkpoint.layers if (layer in spec.draft_layers) == mtp]
    residence = methods[0].source.residence
    tiers = [checkpoint.tiers(layer) for layer in layers]
    up_scales = {checkpoint.up_scales.get(layer, 1) for layer in layers}
    return {
        "tier": layout.tier,
        "layers": len(layers),
        "kept_layers": 0 if mtp else len(checkpoint.kept_layers),
        "hot_experts": sum(len(hot) for hot, _ in tiers),
        "tail_experts": sum(len(tail) for _, tail in tiers),
        "map": layout.fingerprint,
        "weights": _mib(sum(it.quant_info.layer.nbytes for it in methods) + residence.card_bytes),
        "expert_cache": _mib(residence.cache_bytes),
        "host_weights": _mib(residence.host_bytes),
        "workspace": _mib(workspace_bytes),
        "rows": rows,
        "role": "both" if role == "null" else role,
        "kernels": _joined({method.kernel_path for method in methods}),
        "layout": layout.name,
        "encodings": _joined(set(map(str, checkpoint.encodings))),
        **linears,
        "up_scale": _joined(up_scales),
        "activations": "int8" if uses_int8(methods) else "16-bit",
    }


def linear_fields(model: Any, source: LinearSource) -> dict[str, object]:
    """Of the trellises outside the routed experts."""
    stored = source.stored.values()
    decoded = [it.matrix for it in stored if it.is_decoded]
    return {
        "linears": "packed" if wants_packed_linears() else "decoded",
        "packed_matrices": sum(it.is_packed for it in stored),
        "packed_weights": _mib(sum(it.linear.nbytes for it in packed_weights(model))),
        "decoded_matrices": len(decoded),
        "decoding_adds": _mib(sum(matrix.added_bytes for matrix in decoded)),
    }


def export_metrics(fields: Mapping[str, object], residence: Residence, is_draft: bool) -> None:
    """The fields label a gauge that is always 1, beside the labels of SGLang's own metrics."""
    if not get_observability().enable_metrics:
        return
    parallel = get_parallel()
    labels = {
        **(get_observability().extra_metric_labels or {}),
        "model_name": get_serving().served_model_name,
        "worker": "draft" if is_draft else "target",
        "tp_rank": parallel.tp_rank,
        "pp_rank": parallel.pp_rank,
        "moe_ep_rank": parallel.moe_ep_rank,
        "dp_rank": parallel.dp_rank or 0,
    }
    _info_gauge((*labels, *fields)).labels(**labels, **fields).set(1)
    residence.export_metrics(labels)


@cache
def _info_gauge(labels: tuple[str, ...]) -> Any:
    # Imported late: the client looks for SGLang's multiprocess folder once, at its import.
    from prometheus_client import Gauge

    # The client's `Info` type does not work across processes.
    about = f"The fields of a worker's {NAME} log line."
    return Gauge(f"sglang:{NAME}_info", about, labels, multiprocess_mode="mostrecent")


def uses_int8(methods: Sequence[Any]) -> bool:
    """Whether large batches run in int8 in any of these layers."""
    infos = (method.quant_info for method in methods)
    return wants_int8() and any(can_use_int8(it.layer) and not it.deterministic for it in infos)


def _joined(values: set[Any]) -> str:
    return "+".join(map(str, sorted(values)))


def _mib(count: int) -> str:
    return f"{count / MIB:.1f}MiB"
