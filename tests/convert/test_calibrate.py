import shutil

import pytest
import torch

from sglang_laguna.convert.data.text import read_documents
from sglang_laguna.convert.data.tokens import token_rows
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.quantizers.nvfp4 import round_expert
from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, write_json
from tests.convert.cases import TOKENS, convert, edited_copy, whole_model

CPU = torch.device("cpu")
ROWS = [torch.arange(100), torch.arange(300, 341)]  # longer than Laguna's sliding window


def streamed_logits(folder):
    source = Source(folder)
    model = StreamedModel(source, ROWS, CPU)
    hidden = model.embed()
    for layer in range(source.spec.num_layers):
        model.advance(hidden, layer)
    return torch.cat([model.logits(row) for row in hidden])


@pytest.mark.parametrize("kind", ["bf16", "granite", "qwen"])
def test_streaming_equals_a_whole_model_forward(sources, kind):
    whole = whole_model(sources(kind))
    with torch.no_grad():
        expected = torch.cat([whole(row[None]).logits[0] for row in ROWS])
    torch.testing.assert_close(streamed_logits(sources(kind)), expected, rtol=0, atol=2e-5)


def test_both_nvfp4_flavours_give_the_same_model(sources):
    found, expected = (streamed_logits(sources(kind)) for kind in ("modelopt", "nvfp4"))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def test_a_quantized_dense_layer_is_dequantized(sources, tmp_path):
    names = {name: f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")}
    source = Source(sources())
    matrices = round_expert(
        DenseExpert(*(source.read_dense(f"{n}.weight", CPU) for n in names.values()))
    )

    def pack(tensors):
        for projection, module in names.items():
            del tensors[f"{module}.weight"]
            tensors |= source.flavour.tensors(module, matrices[projection])

    def round_trip(tensors):
        tensors |= {f"{module}.weight": matrices[p].dequantize() for p, module in names.items()}

    found = streamed_logits(edited_copy(source.folder, tmp_path / "packed", pack))
    expected = streamed_logits(edited_copy(source.folder, tmp_path / "plain", round_trip))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks {NORM}"),
        (lambda tensors: tensors.update({"model.extra": torch.ones(1)}), "holds model.extra"),
        (lambda tensors: tensors.update({NORM: torch.ones(3)}), r"has shape \[3\]"),
        (lambda tensors: tensors[NORM].fill_(torch.nan), "layer 1 .* gives NaN"),
        (
            lambda tensors: tensors.update({NORM: tensors[NORM].to(torch.float8_e4m3fn)}),
            "is torch.float8",
        ),
    ],
)
def test_loading_is_strict(sources, tmp_path, edit, message):
    with pytest.raises(LagunaError, match=message):
        streamed_logits(edited_copy(sources(), tmp_path / "edited", edit))


def test_the_checkpoints_own_code_is_never_run(sources, text, tmp_path, out):
    folder = shutil.copytree(sources(), tmp_path / "remote")
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "remote.Anything")
    write_json(folder / "config.json", read_json(folder / "config.json") | {"auto_map": classes})
    convert(folder, out, text, stage=Stage.CALIBRATE)
    assert sum(Work(out / "work").layer(2).stats().routed_tokens) == 2 * TOKENS


def test_records_match_transformers_own_experts(sources, text, out):
    folder = sources("bf16")
    convert(folder, out, text, stage=Stage.CALIBRATE)
    whole, calls = whole_model(folder), []
    experts = whole.model.layers[2].mlp.experts
    hook = experts.register_forward_pre_hook(lambda module, arguments: calls.append(arguments))
    with torch.no_grad():
        for row in token_rows(Source(folder), read_documents(text), TOKENS):
            whole(row[None])
        hook.remove()
        x, ids, weights = map(torch.cat, zip(*calls, strict=True))
        saliency = [experts(x, ids, weights * (ids == e)).square().sum().item() for e in range(4)]
    files = Work(out / "work").layer(2)
    assert files.stats().saliency == pytest.approx(saliency, rel=1e-4)
    assert files.stats().routed_tokens == ids.flatten().bincount().tolist()
    assert torch.equal(files.inputs().ids.long(), ids)
    torch.testing.assert_close(files.inputs().weights, weights)
    torch.testing.assert_close(files.inputs().x, x.bfloat16(), rtol=0.01, atol=1e-4)
