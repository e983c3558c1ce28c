"""From `convert` to a real server's answer."""

from dataclasses import replace

import pytest

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.demo.run import MODEL
from sglang_laguna.reports.evaluate import evaluate
from sglang_laguna.testing.check import Reference, ask
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from sglang_laguna.testing.writers import write_stock
from tests.convert.cases import convert, write_dequantized_copy

pytestmark = pytest.mark.server


def served_error(serve, out, device, scratch):
    """Against transformers, on the dequantized weights of `out`."""
    server = serve(out, device)
    server.wait_for()
    answers = ask(server)
    return Reference(write_dequantized_copy(out, scratch / "plain")).median_error(answers)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"bpw": 3.5}], ids=["tier", "bpw"])
def test_encoding_on_a_gpu_to_a_gpu_server(serve, text, tmp_path, out, options):
    source = tmp_path / "source"
    write_stock(replace(MODEL, bf16_layers=(2,)), source)
    assert convert(source, out, text, tokens=4096, **options)
    assert bool(open_checkpoint(out).packed_linears) == bool(options)
    divergence = evaluate(str(out), str(source), text, 1024).kl_divergence
    error = served_error(serve, out, "cuda", tmp_path)
    print(f"KL from the source {divergence:.4f}, served log-probability error {error:.4f}")
    assert 0 < divergence < 0.1
    assert error < LOGPROB_LIMIT


@pytest.mark.parametrize(("kind", "options"), [("qwen", {}), ("padded", {"bpw": 4.0})])
def test_a_converted_qwen_on_a_cpu_server(
    serve, encoder, sources, text, tmp_path, out, kind, options
):
    assert convert(sources(kind), out, text, **options)
    assert served_error(serve, out, "cpu", tmp_path) < LOGPROB_LIMIT
