"""`--bpw` from end to end, with the real encoder."""

import shutil
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.cli.main import app
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.outputs import stock
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages import encode
from sglang_laguna.convert.work.folder import LayerWork
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.families import FAMILIES
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.reports.evaluate import evaluate
from sglang_laguna.storage.checksums import changed_files, read_checksums
from sglang_laguna.storage.files import read_json
from sglang_laguna.storage.tensor_folder import INDEX_NAME, TensorFolder
from tests.convert.cases import contents, convert, later, relative, same_bytes, write_text

CPU = torch.device("cpu")


def stored_bits(out):
    """The routed experts' mean bits a weight, from the sizes of the tensors on disk."""
    result, spec = Source(out), open_checkpoint(out).spec
    names = [name for layer in result.expert_names.values() for name in layer]
    matrices = [name for name in names if len(result.base.info(name).shape) > 1]
    weights = len(spec.sparse_layers) * spec.num_experts * 3 * spec.hidden * spec.width
    return 8 * result.nbytes(matrices) / weights


def expert_errors(out, source):
    """Of each matrix of the hybrid layers, with its encoding's bits."""
    hybrid, original = open_checkpoint(out), Source(source)
    for layer in hybrid.layers:
        experts = original.dense_experts(layer, CPU)
        for group in hybrid.read_layer(layer).groups:
            for slot, expert in enumerate(group.ids):
                wanted = experts[expert].padded()
                for *pair, encoding in zip(
                    group.dequantize(slot), wanted, group.encodings, strict=True
                ):
                    yield relative(*pair), encoding.bits


@pytest.mark.parametrize(
    ("kind", "bpw"), [("granite", 1.5), ("qwen", 3.3), ("padded", 4.0), ("qwen", 8.0)]
)
def test_the_size_is_met_and_the_experts_are_the_sources(encoder, sources, text, out, kind, bpw):
    assert convert(sources(kind), out, text, bpw=bpw, linear_bits=16)
    step = 1 / 24 * (4 / 3 if kind == "padded" else 1)  # one more bit for one matrix
    assert bpw - step < stored_bits(out) <= bpw
    described = read_json(out / "config.json")["quantization_config"]["bits"]
    assert described == pytest.approx(stored_bits(out), abs=1e-4)
    errors = list(expert_errors(out, sources(kind)))
    assert len(errors) == 24 and all(error < 1.8 * 2**-bits for error, bits in errors)


def test_experts_keep_the_names_of_a_source_without_its_wrapper(
    encoder, sources, text, out, monkeypatch
):
    family = FAMILIES["qwen3_moe"]
    wrapped = replace(family, block="wrapper.layers.{layer}.mlp", other_blocks=(family.block,))
    monkeypatch.setitem(FAMILIES, "qwen3_moe", wrapped)
    convert(sources("qwen"), out, text, bpw=3.3, linear_bits=16)
    assert "model.layers.1.mlp.experts.3.down_proj.trellis" in open_checkpoint(out).tensors


def test_the_result_is_an_ordinary_checkpoint(encoder, sources, text, out, monkeypatch):
    monkeypatch.setattr(stock, "SHARD_BYTES", 400_000)
    source = Source(sources("padded"))
    convert(source.folder, out, text, bpw=4.0, linear_bits=16)
    tensors, spec, config = TensorFolder(out), source.spec, read_json(out / "config.json")
    assert len(tensors.shards) > 2 and max(p.stat().st_size for p in tensors.shards) < 410_000
    assert read_json(out / INDEX_NAME)["weight_map"].keys() == tensors.names
    assert not any(path.is_dir() for path in out.iterdir())
    for name in source.base.names:
        if source.expert_layer(name) is None:
            assert same_bytes(tensors.read(name), source.base.read(name))
    for layer in spec.sparse_layers:
        gates, ups, downs = ([spec.matrix_name(layer, e, p) for e in range(4)] for p in PROJECTIONS)
        for names in ([f"{m}.suh" for m in gates + ups], [f"{m}.svh" for m in downs]):
            assert all(same_bytes(tensors.read(name), tensors.read(names[0])) for name in names)
        assert tensors.read(f"{ups[1]}.svh").ne(0).tolist() == [True] * 192 + [False] * 64
        assert tensors.read(f"{ups[1]}.mul1").item() & 0xFFFFFFFF == 0x83DCD12D
    assert config["quantization_config"]["scope"] == "routed_experts_only"
    record = config["laguna_hybrid"]
    assert (record["format_version"], record["settings"]["bpw"]) == (2, 4.0)
    assert read_checksums(out).keys() == {INDEX_NAME, *(path.name for path in tensors.shards)}


@pytest.mark.parametrize(
    ("parent", "origin"), [("models--us--tiny", ("us/tiny", "abc123")), ("runs", ("abc123", None))]
)
def test_the_sources_name_and_revision_are_recorded(
    encoder, sources, text, tmp_path, out, parent, origin
):
    folder = shutil.copytree(sources("qwen"), tmp_path / parent / "snapshots/abc123")
    convert(folder, out, text, bpw=3.3)
    record = read_json(out / "config.json")["laguna_hybrid"]["source"]
    assert (record["name"], record["revision"]) == origin


@pytest.mark.parametrize("options", [{}, {"bpw": 3.3}], ids=["tier", "bpw"])
def test_one_flipped_bit_in_any_file_of_weights_is_noticed(encoder, sources, text, out, options):
    convert(sources("qwen"), out, text, **options)
    for path in out.rglob("*.safetensors"):
        data = path.read_bytes()
        path.write_bytes(data[:-5] + bytes([data[-5] ^ 1]) + data[-4:])
        changed = list(changed_files(out, read_checksums(out)))
        assert changed == [f"{path.relative_to(out)} differs"]
        path.write_bytes(data)


def test_shuffled_hessians_or_sensitivities_cost_much(encoder, sources, tmp_path, monkeypatch):
    source = sources("uneven")
    seen, unseen = (write_text(tmp_path / f"{n}.txt", seed=n, letters=40) for n in range(2))
    task, sensitivity = encode.LayerEncoder.task, LayerWork.sensitivity

    def divergence(name):
        convert(source, tmp_path / name, seen, tokens=3000, bpw=3.0, linear_bits=16)
        return evaluate(str(tmp_path / name), str(source), unseen, 2048).kl_divergence

    def with_anothers_hessians(self, job, side, device):
        other = task(self, replace(job, expert=(job.expert + 1) % 4), side, device)
        return replace(task(self, job, side, device), hessians=other.hessians)

    def anothers_sensitivity(self):
        return {k: replace(v, values=v.values.roll(1)) for k, v in sensitivity(self).items()}

    real = divergence("real")
    with monkeypatch.context() as patch:
        patch.setattr(encode.LayerEncoder, "task", with_anothers_hessians)
        hessians = divergence("hessians")
    monkeypatch.setattr(LayerWork, "sensitivity", anothers_sensitivity)
    sensitivities = divergence("sensitivities")
    assert 1.5 * real < min(hessians, sensitivities)


def test_a_sources_4_bit_experts_stay_hot_where_that_pays(encoder, sources, text, out):
    source = Source(sources("nvfp4"))
    convert(source.folder, out, text, bpw=4.1, linear_bits=16)
    hybrid = open_checkpoint(out)
    hot = {(layer, expert) for layer in hybrid.layers for expert in hybrid.tiers(layer)[0]}
    assert 0 < len(hot) < 8 and 4.1 - 1 / 16 < stored_bits(out) <= 4.1
    for name in source.base.names:
        if (tensor := source.spec.parse(name)) and tensor[:2] in hot:
            assert same_bytes(hybrid.tensors.read(name), source.base.read(name))
    described = hybrid.config["quantization_config"]["non_routed_quantization"]
    assert described == source.config["quantization_config"]


@pytest.mark.parametrize("options", [{"bpw": 5.0}, {"expert_gib": 1.0}])
def test_a_budget_that_leaves_nothing_to_encode_says_so(sources, text, out, capsys, options):
    assert convert(sources("nvfp4"), out, text, **options)
    assert "nothing is trellis-coded" in capsys.readouterr().out
    assert Source(out).is_nvfp4(1) and Source(out).is_nvfp4(2)


@pytest.mark.parametrize(("kind", "option"), [("bf16", "hot_layers"), ("nvfp4", "keep_layers")])
def test_hot_and_kept_layers_count_towards_the_size(encoder, sources, text, out, kind, option):
    with pytest.raises(LagunaError, match=r"at least 2\.75 bits a weight"):
        convert(sources(kind), out, text, bpw=2.5, **{option: "2"})
    assert convert(sources(kind), out, text, bpw=3.75, linear_bits=16, **{option: "2"})
    assert stored_bits(out) == 3.75
    assert open_checkpoint(out).tiers(2) == ([0, 1, 2, 3], [])


def test_another_plan_encodes_only_the_rates_that_it_lacks(encoder, sources, text, tmp_path, out):
    source, work = sources("uneven"), tmp_path / "scratch"
    convert(source, tmp_path / "first", text, bpw=3.0, work=work, keep_work=True)
    reusable = len(list(work.rglob("*K3-*")))
    encoder.tasks.clear()
    convert(source, out, text, bpw=3.0, rates="3", work=work)
    assert 0 < reusable == 16 - len(encoder.tasks) < 16
    convert(source, tmp_path / "fresh", text, bpw=3.0, rates="3")
    assert contents(out) == contents(tmp_path / "fresh")
    assert {bits for _, bits in expert_errors(out, source)} == {3}


def test_layers_can_be_encoded_on_another_host(encoder, sources, text, tmp_path, out):
    source, other = sources("qwen"), tmp_path / "other host"
    convert(source, tmp_path / "whole", text, bpw=3.3)
    for layers in ("1", "0"):
        convert(source, out, text, bpw=3.3, stage=Stage.CALIBRATE, layers=layers)
    later(Stage.PLAN, source, out)
    shutil.copytree(out / "work", other / "work", ignore=shutil.ignore_patterns("layer-00"))
    later(Stage.ENCODE, "not/here", other, layers="1")
    later(Stage.ENCODE, source, out, layers="0")
    assert not later(Stage.PACK, source, out, layers="0")
    shutil.copytree(other / "work/layer-01/encoded", out / "work/layer-01/encoded")
    assert later(Stage.PACK, source, out)
    assert contents(out) == contents(tmp_path / "whole")


def test_a_dry_run_predicts_the_size_and_writes_nothing(encoder, sources, text, out):
    arguments = ["convert", sources("qwen"), out, "--bpw", 3.3, "--calibration", text]
    arguments = list(map(str, [*arguments, "--tokens", 600, "--min-routed-tokens", 8]))
    dry = CliRunner().invoke(app, [*arguments, "--dry-run"])
    assert dry.exit_code == 0 and "of disk, and roughly" in dry.stdout and not out.exists()
    assert "is finished" in CliRunner().invoke(app, arguments).stdout
    predicted = float(dry.stdout.split("the whole model ")[1].split()[0]) * 2**30
    assert read_json(out / INDEX_NAME)["metadata"]["total_size"] == pytest.approx(
        predicted, rel=0.01
    )
