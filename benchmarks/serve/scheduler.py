"""What the benchmark adds to SGLang's scheduler process. Only `watch_misses` sees timed steps."""

from __future__ import annotations

from collections import defaultdict
from itertools import count
from typing import Any

import torch
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.model_loader import loader
from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks.serve.models import draw_weights
from benchmarks.serve.timing import mean_distinct, missed_bytes_a_step
from benchmarks.serve.turn import Turn

_PROFILED_STEPS = 8


def run_scheduler(turn: Turn, *args: Any, **kwargs: Any) -> None:
    loader.initialize_dummy_weights = draw_weights
    methods = watch_routes, record_routes, watch_misses, record_misses, profile_decoding

    def handle(scheduler: Any, request: Any) -> RpcReqOutput:
        {it.__name__: it for it in methods}[request.method](scheduler, turn)
        return RpcReqOutput(success=True, message="")

    Scheduler.handle_rpc_request = handle
    turn.wait()
    run_scheduler_process(*args, **kwargs)


def watch_routes(scheduler: Any, turn: Turn) -> None:
    routes = scheduler.watched_routes = defaultdict(list)

    def keep(router: TopK, inputs: Any, output: Any) -> None:
        routes[router].append(output.topk_ids.clone())

    for module in scheduler.tp_worker.model_runner.model.modules():
        if isinstance(module, TopK):
            module.register_forward_hook(keep)


def record_routes(scheduler: Any, turn: Turn) -> None:
    workload = turn.workload
    length = workload.prompt_tokens + workload.output_tokens
    layers = [
        torch.cat([ids for ids in calls if len(ids) >= length])  # the rest are decode steps
        for calls in scheduler.watched_routes.values()
    ]
    routes = torch.stack(layers).unflatten(1, (workload.routed_requests, length)).cpu().numpy()
    turn.record(distinct_experts=round(mean_distinct(routes[:, :, workload.prompt_tokens :]), 1))


def watch_misses(scheduler: Any, turn: Turn) -> None:
    """The card keeps its totals in host memory, so a step does not wait for them."""
    cache, run_batch = _expert_cache(scheduler), scheduler.run_batch
    scheduler.watched_steps = []

    def watched(batch: Any, *args: Any, **kwargs: Any) -> Any:
        requests = batch.batch_size() if batch.forward_mode.is_decode() else 0
        scheduler.watched_steps.append((requests, cache.totals.fetched_bytes))
        return run_batch(batch, *args, **kwargs)

    scheduler.run_batch = watched


def record_misses(scheduler: Any, turn: Turn) -> None:
    turn.record(
        missed_bytes_a_step=missed_bytes_a_step(scheduler.watched_steps, turn.workload),
        offloaded_bytes=_expert_cache(scheduler).residency.freed_bytes,
    )


def _expert_cache(scheduler: Any) -> Any:
    layer = scheduler.tp_worker.model_runner.model.model.layers[-1]
    return layer.mlp.experts.quant_method.source.residence.cache


def profile_decoding(scheduler: Any, turn: Turn) -> None:
    """Record where a few steps of the next request spend their time, in microseconds a step."""
    run_batch, steps, first = scheduler.run_batch, count(), turn.workload.untimed_tokens
    device, profiler = torch.get_device_module(turn.device), profile()

    def profiled(*args: Any, **kwargs: Any) -> Any:
        if (step := next(steps)) == first:
            device.synchronize()
            profiler.start()
        elif step == first + _PROFILED_STEPS:
            device.synchronize()
            profiler.stop()
            turn.record(kernels=_kernels(profiler, getattr(DeviceType, turn.device.upper())))
        return run_batch(*args, **kwargs)

    scheduler.run_batch = profiled


def _kernels(profiler: profile, device: DeviceType) -> list[dict[str, Any]]:
    spans = defaultdict(list)
    for event in profiler.events():
        if event.device_type == device and not event.is_user_annotation:
            spans[event.name].append(event.time_range.elapsed_us())
    return [
        {"name": name, "calls": len(us) / _PROFILED_STEPS, "us": sum(us) / _PROFILED_STEPS}
        for name, us in sorted(spans.items(), key=lambda item: -sum(item[1]))
    ]
