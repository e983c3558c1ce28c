"""Loading a changed pack again and again in one process. For `in_sglang` tests only."""

from contextlib import contextmanager
from unittest import mock

import torch
from safetensors.torch import load_file

from sglang_laguna.storage.files import save_tensors
from tests.models.stand_ins import load_draft, worker


class Reloader:
    """Builds SGLang's model anew, and loads it through the worker's own hooks."""

    def __init__(self, folder, hooks, runner):
        self.folder, self.hooks, self.target = folder, hooks, runner
        self.tensors = {
            name: it.clone() for name, it in load_file(folder / "model.safetensors").items()
        }
        self.spec, self._draft = hooks.checkpoint.spec, None

    def load(self, tensors, draft=False):
        from sglang.srt.arg_groups.overrides import resolving_view
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.model_loader import get_model

        from sglang_laguna.backend.packed import packed_modules
        from sglang_laguna.checkpoint.hybrid import open_checkpoint

        def build(runner):
            settings = {"model_config": runner.model_config, "load_config": runner.load_config}
            runner.model = get_model(**settings, device_config=DeviceConfig("cpu"))

        if draft and not self._draft:
            self.load(self.tensors)
            self._draft = load_draft(self.target)
        save_tensors(self.folder / "model.safetensors", tensors)
        self.hooks.checkpoint = open_checkpoint(self.folder)
        arguments = resolving_view(self.target.server_args)
        self.hooks.packed = packed_modules(self.hooks.checkpoint, arguments)
        runner = self._draft if draft else self.target
        with mock.patch.object(self.hooks, "_finish"):  # which only warms up, at some cost
            self.hooks.initialize(build, runner)
        return runner.model


@contextmanager
def reloading(folder, arguments="", rank=0, port=None):
    from sglang_laguna.backend.worker import Worker

    with (
        mock.patch.object(Worker, "hooks", autospec=True, side_effect=Worker.hooks) as hooks,
        worker(folder, "cpu", arguments, rank, port) as runner,
    ):
        yield Reloader(folder, hooks.call_args.args[0], runner)


@torch.no_grad()
def behaviour(model):
    """All that a model's answers depend on: its tensors, and what its packed modules compute."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    from sglang_laguna.backend.linear import packed_weight

    found = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, module in model.named_modules():
        if isinstance(module, FusedMoE) and hasattr(module.quant_method, "quant_info"):
            ids = torch.arange(module.num_experts)[:, None]
            x = torch.ones(len(ids), module.hidden_size).bfloat16()
            found[name] = module(x, StandardTopKOutput(torch.ones(ids.shape), ids, None))
        elif packed := packed_weight(module):
            found[name] = packed.times(torch.ones(1, packed.linear.inputs, dtype=packed.dtype))
    return found
