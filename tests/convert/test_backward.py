import json
import weakref

import pytest
import torch

from sglang_laguna.convert.data.text import read_documents
from sglang_laguna.convert.data.tokens import token_rows
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.quantizers import hessian
from sglang_laguna.convert.sources.expert import DenseExpert, Side
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.stages import backward, sensitivity
from sglang_laguna.convert.work.folder import Work
from tests.convert.cases import TOKENS, convert, relative, whole_model

CPU = torch.device("cpu")


@pytest.fixture
def in_fp32(monkeypatch):
    for module in (backward, hessian, sensitivity):
        monkeypatch.setattr(module, "fast_type", lambda device: torch.float32)


@pytest.mark.parametrize("kind", ["bf16", "granite"])
def test_gradients_equal_a_whole_models(in_fp32, sources, text, out, kind, monkeypatch):
    source, whole = Source(sources(kind)), whole_model(sources(kind))
    monkeypatch.setattr(StreamedModel, "fisher_gradient", lambda self, hidden, rng: hidden.cos())
    convert(source.folder, out, text, bpw=3.0, stage=Stage.CALIBRATE)
    layer, outputs, expected = source.spec.sparse_layers[0], [], []
    for module in (whole.get_submodule(source.spec.experts_module(layer)), whole.model.layers[-1]):
        module.register_forward_hook(lambda module, arguments, output: outputs.append(output))
    for row in token_rows(source, read_documents(text), TOKENS):
        whole(row[None])
        expected += torch.autograd.grad(outputs[-1].sin().sum(), outputs[-2])
    found = Work(out / "work").layer(layer).gradients()
    assert relative(found.float(), torch.cat(expected)) < 3e-3  # stored in bf16


def test_predictions_within_a_prompt_count_for_little(sources, tmp_path, out, monkeypatch):
    monkeypatch.setattr(StreamedModel, "fisher_gradient", lambda self, hidden, rng: hidden**0)
    question, answer = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}
    cases = ([question, answer], "user: hi\nassistant: "), ([question], ""), ([answer], "")
    for messages, prompt in cases:
        (text := tmp_path / "chat.json").write_text(json.dumps({"messages": messages}))
        folder = out / "-".join(it["role"] for it in messages)
        convert(sources(), folder, text, bpw=3.0, stage=Stage.CALIBRATE)
        work = Work(folder / "work")
        found = work.layer(work.spec().num_layers - 1).gradients()[:, 0].float().square()
        given = max(0, len(prompt) - 1)  # its last token predicts the answer
        expected = [1 / 32] * given + [1] * (len(found) - given)
        assert (found / found[-1]).tolist() == pytest.approx(expected, rel=0.02)


def test_sensitivity_predicts_the_kl_of_noise_in_a_matrix(sources, text, out):
    source, whole = Source(sources("uneven")), whole_model(sources("uneven"))
    convert(source.folder, out, text, tokens=3000, bpw=3.0, stage=Stage.CALIBRATE)
    rows = torch.stack(token_rows(source, read_documents(text), 2048))
    torch.manual_seed(0)
    with torch.no_grad():
        exact, experts = whole(rows).logits.log_softmax(-1), whole.model.layers[1].mlp.experts
        for side, stack in zip(Side, (experts.gate_up_proj, experts.down_proj), strict=True):
            for expert in (2, 3):  # their outputs differ eightfold
                saved = stack[expert].clone()
                stack[expert] += 0.1 * saved.std() * torch.randn_like(saved)
                divergence = (exact.exp() * (exact - whole(rows).logits.log_softmax(-1))).sum(-1)
                stack[expert] = saved
                predicted = 0.1**2 * Work(out / "work").layer(1).sensitivity()[side].values[expert]
                assert divergence.mean().item() == pytest.approx(predicted.item(), rel=0.3)


@pytest.mark.parametrize("options", [{}, {"bpw": 3.0}], ids=["tier", "bpw"])
def test_calibration_holds_one_layer_as_stored_and_few_decoded_experts(
    sources, text, out, monkeypatch, options
):
    alive, peaks = {"stored": 0, "decoded": 0}, {"stored": 0, "decoded": 0}
    read, decode = Source.read_expert, DenseExpert.of

    def watch(kind, value, tensor):
        alive[kind] += 1
        peaks[kind] = max(peaks[kind], alive[kind])
        weakref.finalize(tensor, lambda: alive.update({kind: alive[kind] - 1}))
        return value

    def watched_read(*arguments):
        return watch("stored", expert := read(*arguments), expert["down"].codes)

    def watched_decode(*arguments):
        return watch("decoded", expert := decode(*arguments), expert.down)

    monkeypatch.setattr(Source, "read_expert", watched_read)
    monkeypatch.setattr(DenseExpert, "of", watched_decode)
    convert(sources("nvfp4"), out, text, stage=Stage.CALIBRATE, **options)
    assert peaks == {"stored": 4, "decoded": 2}
