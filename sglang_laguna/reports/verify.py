"""Checking files against checksums, kernels against the reference, and a tail against its base."""

from __future__ import annotations

import glob
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from sglang_laguna.bench.accuracy import relative_errors
from sglang_laguna.checkpoint.float4 import read_float4
from sglang_laguna.checkpoint.hybrid import Checkpoint, open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.checkpoint.rows import StoredRows
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.formats.linear import LinearWeights
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.ops.cuda import expect_encodings
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.linear import expect_linear_encodings, packed_linear, prepare_linear
from sglang_laguna.ops.moe import build_kernels, hybrid_moe
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.rows import RowDecoder
from sglang_laguna.ops.tolerance import OVERALL_LIMIT, ROW_LIMIT
from sglang_laguna.ops.workspace import Workspace
from sglang_laguna.storage.checksums import CHECKSUMS_NAME, present_files, read_checksums
from sglang_laguna.storage.hashes import compare_hashes

# From one decode step to a prefill chunk, with odd counts, so that every tile shape runs.
ROW_COUNTS = (1, 3, 5, 25, 97, 181, 257, 1024, 4099)
# Relative error of a tail matrix, by its bits. Unrelated weights give 1.4.
TAIL_LIMITS = {2: 0.7, 3: 0.45, 4: 0.3}
_MOST_RESULTS = 1 << 26  # of one call, so that a head's batches fit a small card
_TABLE_SAMPLE = 4096  # rows
_CUT_BY_INPUTS = ("o_proj", "out_proj", "down_proj", "w2", "wo_b")


@dataclass(frozen=True)
class Check:
    layer: int | None
    subject: str
    passed: bool | None  # `None`: it could not be made
    detail: str

    def __str__(self) -> str:
        verdict = {True: "ok", False: "MISMATCH", None: "skipped"}[self.passed]
        place = "" if self.layer is None else f"layer {self.layer}, "
        return f"{verdict:8}  {place}{self.subject}: {self.detail}"


def verify(
    model: str,
    layers: Sequence[int] = (),
    device: str = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    tp_size: int = 1,
    revision: str | None = None,
) -> Iterator[Check]:
    """On the CPU there are no kernels to check."""
    target, placement = _device(device), Placement(tp_size - 1, tp_size)
    checkpoint = open_checkpoint(model, revision=revision, hashes=False)
    chosen = list(dict.fromkeys(layers)) or default_layers(checkpoint)
    for layer in chosen:
        checkpoint.groups(layer, placement)  # refuses a bad layer or TP size before any work
    yield from _check_files(checkpoint)
    expect_encodings(checkpoint.encodings)
    yield from _check_linears(checkpoint, chosen, placement, target, dtype)
    for module, table in checkpoint.layout.rows.items():
        yield check_table(module, table, target, dtype)
    for layer in chosen:
        weights = checkpoint.read_layer(layer, placement)  # which checks what it reads
        if target.type == "cuda":
            with torch.cuda.device(target):
                yield from _check_kernels(checkpoint, layer, weights.to(target), target, dtype)
        else:
            yield Check(layer, "CUDA path", None, "the device is the CPU")
        del weights
        if checkpoint.layout.flavour and checkpoint.tiers(layer)[1]:
            yield _check_tail(checkpoint, layer, target)


def default_layers(checkpoint: Checkpoint) -> list[int]:
    """The first, a middle and the last layer, and others until every encoding is among them."""
    layers = checkpoint.layers
    encodings = {layer: checkpoint.encodings_in(layer) for layer in layers}
    chosen = {layers[0], layers[len(layers) // 2], layers[-1]}
    for layer in layers:
        if encodings[layer].difference(*(encodings[at] for at in chosen)):
            chosen.add(layer)
    return sorted(chosen)


def default_linears(checkpoint: Checkpoint, layers: Collection[int]) -> list[str]:
    """Those of `layers` and the head, and others until every encoding and size is among them."""
    spec, chosen, seen = checkpoint.spec, [], set()
    packed = checkpoint.packed_linears
    for module in sorted(packed, key=lambda name: spec.layer_of(name) not in layers):
        kind = packed[module].encodings, packed[module].shape
        if kind not in seen or spec.layer_of(module) in layers:
            chosen.append(module)
        seen.add(kind)
    return chosen


def _check_files(checkpoint: Checkpoint) -> Iterator[Check]:
    """Every file is read again: a disk can change one and leave its times as they were."""
    folder, layout = checkpoint.model_dir, checkpoint.layout
    listed = read_checksums(folder)
    if listed and checkpoint.snapshot:  # opening fetched only what serving needs
        checkpoint.snapshot.fetch([glob.escape(name) for name in listed])
    present = present_files(folder, layout.moved_folders) if listed else {}
    files = {*layout.files(None), *(present[name] for name in listed if name in present)}
    compared, changed = compare_hashes(
        folder, files, layout.moved_folders, layout.other_folders, afresh=True
    )
    faults = [f"{name} is missing, by {CHECKSUMS_NAME}" for name in listed if name not in present]
    faults += [f"{path} differs, by {record.path.name}" for path, record in changed.items()]
    for fault in faults:
        yield Check(None, "checksums", False, fault)
    if compared and not faults:
        yield Check(None, "checksums", True, f"{len(compared)} files are as they were written")


def compare(layer: int | None, subject: str, out: torch.Tensor, expected: torch.Tensor) -> Check:
    overall, worst = relative_errors(out, expected)
    detail = (
        f"error {overall:.1e} (limit {OVERALL_LIMIT:.0e}), "
        f"worst row {worst:.1e} (limit {ROW_LIMIT:.0e})"
    )
    return Check(layer, subject, overall <= OVERALL_LIMIT and worst <= ROW_LIMIT, detail)


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (name == kind or index.isdecimal()):
        raise LagunaError(f"--device is {name!r}, but must be cuda, cuda:N or cpu.")
    if int(index or 0) >= torch.cuda.device_count():
        raise LagunaError(f"There is no CUDA GPU {name!r}; --device cpu checks only the files.")
    return torch.device(kind, int(index or 0))


def _check_kernels(
    checkpoint: Checkpoint,
    index: int,
    weights: LayerWeights,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[Check]:
    top_k, options = min(checkpoint.spec.top_k, weights.num_experts), checkpoint.options(index)
    rng, most = torch.Generator(device).manual_seed(index), max(ROW_COUNTS)
    x = torch.randn(most, weights.hidden, generator=rng, device=device).to(dtype)
    scores = torch.rand(most, weights.num_experts, generator=rng, device=device)
    topk_weights, topk_ids = scores.topk(top_k)
    inputs = x, topk_weights / topk_weights.sum(-1, keepdim=True), topk_ids.int()
    expected = reference_moe(*inputs, weights, options)
    layer = replace(prepare_layer(weights, device), options=options)
    path = build_kernels(layer, dtype)
    workspace = Workspace([layer], most, top_k)
    for rows in ROW_COUNTS:
        x, topk_weights, topk_ids = batch = [tensor[:rows] for tensor in inputs]
        eager = hybrid_moe(x, topk_weights, topk_ids, layer, workspace)
        yield compare(index, f"{path} path, {rows} rows, eager", eager, expected[:rows])
        replayed = _replay(partial(hybrid_moe, layer=layer, workspace=workspace), batch)
        yield compare(index, f"{path} path, {rows} rows, graph", replayed, expected[:rows])


def _check_linears(
    checkpoint: Checkpoint,
    layers: Collection[int],
    placement: Placement,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[Check]:
    dense = checkpoint.layout.dense
    for matrix in dense.values():
        matrix.check_values()
    chosen = default_linears(checkpoint, layers)
    expect_linear_encodings(checkpoint.linear_encodings)
    for module in chosen:
        weights = dense[module].read()  # which checks what it reads
        if device.type == "cuda":
            with torch.cuda.device(device):
                yield check_linear(module, _share(module, weights, placement), device, dtype)
    if chosen and device.type != "cuda":
        yield Check(None, f"CUDA path of {len(chosen)} linears", None, "the device is the CPU")


def _share(module: str, weights: LinearWeights, placement: Placement) -> LinearWeights:
    """Cut as SGLang cuts most: the inputs of a block's last matrix, and the others' outputs."""
    is_last = module.rpartition(".")[2] in _CUT_BY_INPUTS
    size = -(-(weights.inputs if is_last else weights.outputs) // placement.tp_size)
    share = range(placement.tp_rank * size, (placement.tp_rank + 1) * size)
    return weights.cut(inputs=share) if is_last else weights.cut(outputs=share)


def check_linear(
    module: str, weights: LinearWeights, device: torch.device, dtype: torch.dtype
) -> Check:
    """The first batch that fails, or else the largest."""
    counts = [rows for rows in ROW_COUNTS if rows * weights.outputs <= _MOST_RESULTS] or [1]
    rng = torch.Generator(device).manual_seed(0)
    x = torch.randn(max(counts), weights.inputs, generator=rng, device=device).to(dtype)
    bias = None if weights.bias is None else weights.bias.to(device, torch.float32)
    expected = torch.nn.functional.linear(x.float(), weights.dequantize(device=device), bias)
    run = partial(packed_linear, linear=prepare_linear(weights, device))
    for rows in counts:
        results = {"eager": run(x[:rows])}
        if device.type == "cuda":
            results["graph"] = _replay(run, [x[:rows]])
        for way, out in results.items():
            check = compare(None, f"{module}, {rows} rows, {way}", out, expected[:rows])
            if not check.passed:
                return check
    return replace(check, subject=f"{module}, up to {rows} rows")


def check_table(module: str, table: StoredRows, device: torch.device, dtype: torch.dtype) -> Check:
    """Reading checks every row's codes. The kernel then decodes rows from all over the table."""
    code, rows = table.read_code(), range(table.shape[0])
    step = max(1, len(rows) // _TABLE_SAMPLE)
    runs = [codes[-first % step :: step].clone() for first, codes in table.read_rows(rows)]
    if device.type != "cuda":
        return Check(None, f"CUDA path of {module}", None, "the device is the CPU")
    codes, ids = torch.cat(runs).to(device), torch.arange(0, len(rows), step, device=device)
    with torch.cuda.device(device):
        decoder = RowDecoder(code, device)
        out = torch.empty(len(ids), code.width, dtype=dtype, device=device)
        out = _replay(lambda ids: decoder.decode_gathered(out, codes, ids, ids // step), [ids])
    return compare(None, f"{module}, {len(ids)} rows, graph", out, decoder.code.decode(codes, ids))


def _replay(run: Callable[..., torch.Tensor], batch: list[torch.Tensor]) -> torch.Tensor:
    """Capture on zeros and replay on `batch`, so that values frozen into the graph would show."""
    buffers = [torch.zeros_like(tensor) for tensor in batch]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(*buffers)
    for buffer, tensor in zip(buffers, batch, strict=True):
        buffer.copy_(tensor)
    graph.replay()
    torch.cuda.synchronize()
    return out.clone()


def _check_tail(checkpoint: Checkpoint, layer: int, device: torch.device) -> Check:
    subject, spec, held = (
        "tail against base",
        checkpoint.spec,
        checkpoint.layout.tail_in_base(layer),
    )
    if not held:
        return Check(layer, subject, None, "the base does not hold the tail's experts")
    (group,) = (group for group in checkpoint.groups(layer) if not group.is_hot)
    tail, errors = checkpoint.read_group(layer, group).to(device), {}
    for expert in held:
        decoded = tail.dequantize(tail.ids.index(expert))
        for projection, matrix in zip(PROJECTIONS, decoded, strict=True):
            prefix = spec.matrix_name(layer, expert, projection)
            stored = read_float4(checkpoint.tensors, prefix, spec.matrix_shape(projection))
            original = stored.to(device).dequantize()
            error = (matrix - original).norm() / original.norm().clamp(min=1e-30)
            errors[expert, projection] = error.nan_to_num(torch.inf).item()
    (expert, projection), worst = max(errors.items(), key=lambda item: item[1])
    limit = TAIL_LIMITS[int(tail.up.bits)]
    detail = f"worst error {worst:.2f} (limit {limit}), in expert {expert}'s {projection} matrix"
    if worst > limit:
        detail += "; was the tail made from another revision?"
    return Check(layer, subject, worst <= limit, detail)
