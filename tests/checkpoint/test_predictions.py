"""`eval`'s forward pass, on packs."""

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.reports import predictions
from sglang_laguna.reports.evaluate import compare
from tests.checkpoint.packs import GOLDEN
from tests.models import writers


@pytest.mark.parametrize("pack", ["laguna-mul1", "qwen3-mixed", "glm4-mcg"])
def test_a_stock_pack_gives_exllamav3s_answers(pack):
    recorded = load_file(GOLDEN / f"packs/{pack}.expected.safetensors")
    source = predictions.open_source(str(GOLDEN / "packs" / pack))
    found = predictions.predict(source, list(recorded["input_ids"]), pack)
    logprobs = torch.stack([found.model.logits(row) for row in found.hidden]).log_softmax(-1)
    assert (logprobs - recorded["logprobs"][..., : logprobs.shape[-1]]).abs().median() < 0.01


def test_a_sliced_pack_too_large_to_keep_decoded_matches_its_twin(tmp_path, monkeypatch):
    monkeypatch.setattr(predictions, "_DECODED_BYTES", 0)
    pack, twin, _ = writers.write_family("mixtral", "rank-sliced", tmp_path)
    other, _, _ = writers.write_family("mixtral", "experts-only", tmp_path / "other")
    rows = list(torch.randint(3, 490, (4, 40), generator=torch.Generator().manual_seed(0)))
    ours, unrelated, reference = (
        predictions.predict(predictions.open_source(str(it)), rows, "")
        for it in (pack, other, twin)
    )
    assert compare(ours, reference, rows).kl_divergence < 1e-3
    result = compare(unrelated, reference, rows)
    by_row = [
        compare(
            *(
                predictions.Predictions(it.model, it.hidden[at : at + 1])
                for it in (unrelated, reference)
            ),
            rows[at : at + 1],
        )
        for at in range(4)
    ]
    means = torch.tensor([it.kl_divergence for it in by_row])
    assert result.kl_divergence > 0.02 and by_row[0].kl_standard_error is None
    assert result.kl_standard_error == pytest.approx(float(means.std()) / 2, rel=1e-3)


def test_the_int8_setting_is_evaluated_too(monkeypatch):
    source = predictions.open_source(str(GOLDEN / "packs/laguna-mul1"))
    rows = list(load_file(GOLDEN / "packs/laguna-mul1.expected.safetensors")["input_ids"])
    exact = predictions.predict(source, rows, "")
    monkeypatch.setenv("LAGUNA_HYBRID_ACTIVATIONS", "int8")
    assert 1e-7 < compare(predictions.predict(source, rows, ""), exact, rows).kl_divergence < 0.02


def test_rows_of_any_lengths_get_the_states_that_they_get_alone():
    source = predictions.open_source(str(GOLDEN / "packs/laguna-mul1"))
    rng = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 250, (size,), generator=rng) for size in (70, 5, 33, 40, 2)]
    for row, found in zip(rows, predictions.predict(source, rows, "").hidden, strict=True):
        (alone,) = predictions.predict(source, [row], "").hidden
        torch.testing.assert_close(found, alone, atol=1e-3, rtol=1e-3)
