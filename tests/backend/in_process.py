"""SGLang's own start-up, step by step and without a server. For `in_sglang` tests only."""

import multiprocessing.connection
import os

from sglang_laguna.backend import FLAG

ARGUMENTS = {
    "cpu": "--device cpu --attention-backend torch_native --disable-hybrid-swa-memory",
    "cuda": "--attention-backend triton --sampling-backend pytorch",
}


def resolve(folder, arguments="", flag=FLAG, device="cpu"):
    """What the launching process does."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    line = f"{flag} {ARGUMENTS[device]} --max-total-tokens 512 {arguments}"
    server_args = prepare_server_args(["--model-path", str(folder), *line.split()])
    server_args.resolve_once()
    return server_args


def publish(server_args, rank=0):
    """What a worker does first."""
    from sglang.srt import runtime_context
    from sglang.srt.layers.moe import utils

    ranks = runtime_context.SpawnRanks(world_rank=rank, gpu_id=0)
    runtime_context.publish(server_args, role="scheduler", ranks=ranks)
    utils.initialize_moe_config()


def load_model(server_args, port=None):
    """Returns SGLang's `ModelRunner`. Several ranks meet at `port`."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import bootstrap
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_device

    from sglang_laguna.testing.network import free_port

    config, port = ModelConfig.from_server_args(server_args), port or free_port()
    bootstrap.init_parallel_runtime(
        server_args=server_args, device=get_device().device, dist_port=port
    )
    bootstrap.init_layer_runtime(model_config=config)
    return ModelRunner(
        model_config=config,
        mem_fraction_static=0.8,
        gpu_id=0,
        nccl_port=port,
        server_args=server_args,
    )


def start_worker(folder, arguments="", device="cpu"):
    server_args = resolve(folder, arguments, device=device)
    publish(server_args)
    return load_model(server_args)


def two_cpu_ranks_settings():
    cores = sorted(os.sched_getaffinity(0))
    return {
        "SGLANG_CPU_OMP_THREADS_BIND": f"{cores[0]}|{cores[-1]}",
        "SGLANG_NCCL_SO_PATH": "/nonexistent",
    }


def bind_cpu_ranks():
    os.environ.update(two_cpu_ranks_settings())


def run_two_ranks(run):
    """Call `run(rank)` in two forks of this process. Both must succeed."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=(rank,)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    # A rank whose peer has failed would wait for it.
    multiprocessing.connection.wait([rank.sentinel for rank in ranks])
    for rank in ranks:
        rank.join(60)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
