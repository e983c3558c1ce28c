import pytest
import torch

from benchmarks.quality import held_out
from benchmarks.quality import screen as quality_screen
from benchmarks.quality.noise import Scales, modelled
from sglang_laguna.convert.data.text import read_documents
from sglang_laguna.convert.quantizers.cpu_search import cpu_search
from sglang_laguna.convert.quantizers.hessian import Hessians
from sglang_laguna.convert.quantizers.scales import hidden_scales
from sglang_laguna.convert.quantizers.trellis import Task, encode_matrices
from sglang_laguna.convert.sources.expert import Side
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import Trellis
from tests.convert.cases import convert


def uneven_task():
    """256 hidden channels, whose second block is larger than the layer's vector expects."""
    torch.manual_seed(0)
    weight = torch.randn(128, 256) * torch.rand(128, 1).add(0.5) * torch.rand(256).add(0.5)
    shared = hidden_scales([weight], torch.Generator().manual_seed(1))
    weight[:, 128:] *= 2
    mixes = [torch.randn(n, n // 2) * torch.rand(n, 1).add(0.3) for n in weight.shape[::-1]]
    hessians = [mix @ mix.mT / len(mix) + 0.05 * torch.eye(len(mix)) for mix in mixes]
    return Task(Side.FRONT, weight, Hessians(*hessians), 0, shared)


def loss(decoded, task):
    error, (inputs, outputs) = decoded - task.weight, task.hessians
    return ((error @ inputs) * (outputs @ error)).sum().item()


def test_the_model_sees_what_an_experts_own_block_scales_would_mend():
    task = uneven_task()
    (real,) = encode_matrices([task], Trellis(3, MUL1), cpu_search)
    usual = loss(modelled(task, 3), task)
    assert usual == pytest.approx(loss(real.matrix.dequantize(), task), rel=0.05)
    assert loss(modelled(task, 3, Scales.BY_BLOCK), task) < 0.9 * usual


def test_a_change_is_judged_block_by_block():
    baseline, counts = torch.tensor([1.0, 50.0, 9.0]), torch.full((3,), 256.0)
    row = quality_screen.paired(1.1 * baseline, baseline, counts)
    assert (row["change"], row["block_change"]) == pytest.approx((0.1, 0.1), rel=1e-4)
    assert row["change_standard_error"] < 1e-6 < row["kl"] / 2 < row["kl_standard_error"]


def test_the_screen_follows_the_converter_and_resumes(
    encoder, sources, text, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(held_out, "corpus_documents", lambda **_: list(read_documents(text)))
    source, work = str(sources("uneven")), Work(out / "work")
    convert(source, out, text, bpw=3.0, half_rates=False, keep_work=True)
    plan = quality_screen.plan_rates(work, "planned")
    for layer, pairs in plan.items():
        assert pairs == list(zip(*work.layer(layer).split().rates.values(), strict=True))
    for task in list(encoder.tasks):
        layer, expert = divmod(task.seed // 2, 65536)
        bits = plan[layer][expert][task.seed % 2]
        (real,) = encoder([task], Trellis(bits, MUL1), cpu_search)
        wanted = loss(real.matrix.dequantize(), task)
        assert loss(modelled(task, bits), task) == pytest.approx(wanted, rel=0.05)

    def divergences(names, cache):
        rows = quality_screen.screen(source, work, names, 600, cache)["rows"]
        return {row["name"]: row["kl"] for row in rows}

    kl = divergences(quality_screen.RECIPES, None)
    assert len(set(kl.values())) == len(kl) - 1  # one block of hidden channels has nothing to scale
    assert kl["unquantized"] < kl["baseline"] / 5 and kl["baseline"] < kl["uniform"]
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(quality_screen, "plan_rates", lambda *_: {0: plan[0]})  # stops at layer 1
        divergences(["sequential"], tmp_path)
    monkeypatch.setattr(quality_screen, "plan_rates", lambda *_: {1: plan[1]})
    assert divergences(["sequential"], tmp_path).items() < kl.items()
