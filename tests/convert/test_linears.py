"""`--linear-bits`, with the real encoder."""

import shutil

import pytest
import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert.data.text import read_documents
from sglang_laguna.convert.data.tokens import token_rows
from sglang_laguna.convert.linears import find_linears
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.quantizers.hessian import InputHessian
from sglang_laguna.convert.settings import PlanOptions
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.stages import linears
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.convert.work.linears import LinearWork
from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.evaluate import evaluate
from sglang_laguna.storage.files import read_json
from tests.convert.cases import (
    LAGUNA,
    TOKENS,
    contents,
    convert,
    edited_copy,
    later,
    relative,
    same_bytes,
    whole_model,
    write_text,
)

CPU = torch.device("cpu")
ATTENTION = {f"model.layers.{n}.self_attn.{it}_proj" for n in (0, 1) for it in "qkvo"}


def rates(out):
    """By module, as the folder's tensors have them."""
    return {
        name: it.parts[0].encoding.bits for name, it in open_checkpoint(out).layout.dense.items()
    }


def assert_close_to(source, out):
    for module, matrix in open_checkpoint(out).layout.dense.items():
        wanted = Source(source).read_dense(f"{module}.weight", CPU)
        error = relative(matrix.decode(CPU, torch.float32), wanted)
        assert error < 2 * 2 ** -matrix.parts[0].encoding.bits, module


@pytest.mark.parametrize(("bpw", "bits"), [(1.5, 6), (6.0, 6), (6.1, 7), (8.0, 8)])
def test_the_default_is_six_bits_or_the_experts(bpw, bits):
    assert PlanOptions(bpw=bpw).resolve(LAGUNA.spec).linear_bits == bits


def test_linears_are_encoded_and_the_rest_is_copied(encoder, sources, text, out, capsys):
    source = Source(sources("qwen"))
    assert convert(source.folder, out, text, bpw=3.3, linear_bits=4)
    assert rates(out) == dict.fromkeys(ATTENTION, 4) | {"lm_head": 6}
    assert_close_to(source.folder, out)
    tensors, config = open_checkpoint(out).tensors, read_json(out / "config.json")
    for name in source.base.names:
        if name.removesuffix(".weight") in rates(out):
            assert name not in tensors
        elif source.expert_layer(name) is None:
            assert same_bytes(tensors.read(name), source.base.read(name))
    assert config["laguna_hybrid"]["format_version"] == 3
    assert "scope" not in config["quantization_config"]
    assert "9 linear layers" in capsys.readouterr().out
    card = (out / "README.md").read_text()
    assert "shared experts | 4 |" in card and "| Head | 6 |" in card and "--linear-bits 4" in card


def test_a_tied_head_and_a_kept_layer_are_copied(encoder, sources, text, tmp_path, out):
    def with_a_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    source = edited_copy(sources("granite"), tmp_path / "source", with_a_head)
    found = Source(source)
    assert {it.module for it in find_linears(found.config, found.spec, found.base, 6)} == ATTENTION
    convert(sources("nvfp4"), out, text, bpw=4.0, keep_layers="1")
    layers = {LAGUNA.spec.layer_of(module) for module in rates(out)}
    assert layers == {0, 2, None}


def test_fp8_is_encoded_and_4_bits_are_copied(encoder, sources, text, tmp_path, out):
    fp8, mxfp4 = (f"model.layers.{n}.self_attn.o_proj" for n in (0, 1))

    def quantize(tensors):
        tensors[f"{fp8}.weight"] = (tensors[f"{fp8}.weight"] * 64).to(torch.float8_e4m3fn)
        tensors[f"{fp8}.weight_scale_inv"] = torch.full((1, 1), 1 / 64)
        tensors[f"{mxfp4}.weight"] = torch.arange(128 * 64).view(128, 64).byte()
        tensors[f"{mxfp4}.weight_scale"] = torch.full((128, 4), 120, dtype=torch.uint8)

    described = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source = edited_copy(sources("qwen"), tmp_path / "fp8", quantize, quantization_config=described)
    convert(source, out, text, bpw=3.3)
    assert rates(out).keys() == ATTENTION - {mxfp4} | {"lm_head"}
    assert_close_to(source, out)
    assert f"{fp8}.weight_scale_inv" not in open_checkpoint(out).tensors


def test_each_hessian_is_of_what_the_whole_model_gives_that_layer(sources, text, out):
    source, whole = Source(sources("bf16")), whole_model(sources("bf16"))
    convert(source.folder, out, text, bpw=3.0, stage=Stage.CALIBRATE)
    found = find_linears(source.config, source.spec, source.base, 6)
    expected = {linear.module: InputHessian(CPU) for linear in found}
    for module, total in expected.items():
        layer = whole.get_submodule(module.replace("shared_expert.", "shared_experts."))
        layer.register_forward_pre_hook(lambda _, given, total=total: total.add(given[0]))
    with torch.no_grad():
        for row in token_rows(source, read_documents(text), TOKENS):
            whole(row[None])
    files = LinearWork(Work(out / "work"), source.spec)
    assert {"down_proj", "q_proj", "lm_head"} <= {it.rpartition(".")[2] for it in expected}
    for linear in found:
        hessian = files.hessians(linear.layer)[linear.module]
        assert relative(hessian, expected[linear.module].result()) < 0.1, linear.module
    shared = files.hessians(1)
    assert shared["model.layers.1.self_attn.q_proj"] is shared["model.layers.1.self_attn.v_proj"]


def test_hessians_pay_and_eval_sees_the_linears(encoder, sources, tmp_path, monkeypatch):
    source = sources("uneven")
    seen, unseen = (write_text(tmp_path / f"{n}.txt", seed=n, letters=40) for n in range(2))

    def divergence(name, bits):
        convert(source, tmp_path / name, seen, tokens=2000, bpw=8.0, rates="8", linear_bits=bits)
        return evaluate(str(tmp_path / name), str(source), unseen, 1024).kl_divergence

    copied, real = divergence("copied", 16), divergence("real", 4)
    monkeypatch.setattr(LinearWork, "hessians", lambda self, layer: {})
    assert 3 * copied < real < divergence("plain", 4) / 2


def test_a_large_matrix_is_encoded_in_runs(encoder, sources, text, out, monkeypatch):
    monkeypatch.setattr(linears, "_WEIGHTS_AT_ONCE", 3 * 128 * 128)
    convert(sources("qwen"), out, text, bpw=3.3)
    assert [len(task.weight) for task in encoder.linears.tasks[8:]] == [384, 128]
    assert_close_to(sources("qwen"), out)


def test_another_output_adds_only_the_linears(encoder, sources, text, tmp_path, out, monkeypatch):
    source, work = sources("qwen"), tmp_path / "scratch"
    convert(source, tmp_path / "fresh", text, bpw=3.3)
    convert(source, tmp_path / "first", text, bpw=3.3, linear_bits=16, work=work, keep_work=True)
    encoder.tasks.clear()
    monkeypatch.setattr(StreamedModel, "retreat", pytest.fail)
    assert convert(source, out, None, bpw=3.3, work=work)
    assert not encoder.tasks and contents(out) == contents(tmp_path / "fresh")


def test_dense_layers_and_the_head_go_with_their_neighbours(encoder, sources, text, tmp_path, out):
    source, other = sources("bf16"), tmp_path / "other host"
    convert(source, out, text, bpw=3.5, linear_bits=16, stage=Stage.CALIBRATE)
    with pytest.raises(LagunaError, match="layer 0 is not calibrated"):
        later(Stage.PLAN, source, out, linear_bits=6)
    for stage in (Stage.CALIBRATE, Stage.PLAN):
        later(stage, source, out)
    shutil.copytree(out / "work", other / "work", ignore=shutil.ignore_patterns("layer-01"))
    later(Stage.ENCODE, "not/here", other, layers="2")
    later(Stage.ENCODE, source, out, layers="1")
    shutil.copytree(other / "work/layer-02/encoded", out / "work/layer-02/encoded")
    assert later(Stage.PACK, source, out)
    assert {"model.layers.0.mlp.down_proj", "lm_head"} < rates(out).keys()
    assert_close_to(source, out)


def test_a_linear_that_decodes_wrongly_is_not_written(encoder, sources, text, out, monkeypatch):
    def spoiled(*arguments):
        return [type(it)(it.matrix, 0.5) for it in encoder.linears(*arguments)]

    monkeypatch.setattr(linears, "encode_matrices", spoiled)
    with pytest.raises(
        LagunaError, match=r"were not written: .*layers\.0\.self_attn\.k_proj \(0\.5"
    ):
        convert(sources("qwen"), out, text, bpw=3.3)
    assert not list(out.rglob("*proj*"))
