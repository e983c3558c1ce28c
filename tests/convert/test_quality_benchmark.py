from benchmarks import encoder as encoder_benchmark
from benchmarks import encoder_layer
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.work.folder import Work
from tests.convert.cases import convert


def test_a_sampled_layer_is_measured(sources, text, tmp_path, out):
    convert(sources("qwen"), out, text, bpw=3.0, stage=Stage.CALIBRATE)
    encoder_layer.sample(str(sources("qwen")), Work(out / "work"), 1, 2, 500, tmp_path / "layer")
    errors = encoder_layer.output_errors(tmp_path / "layer", 4, {"ours": encoder_layer.ours})
    assert 2**-4 < errors["ours"] < 2**-4 * 2.5  # three matrices' errors add


def test_the_encoder_benchmarks_layer_is_encoded_for_both_layouts(tmp_path):
    work, sizes = Work(tmp_path), {"hidden_size": 128, "moe_intermediate_size": 128}
    encoder_benchmark.write_calibration(work, encoder_benchmark.LAGUNA_S | sizes, 4096)
    for as_bpw, pattern in ((True, "layer-01/encoded/*"), (False, "tail/custom/layer-01/*")):
        encoder_benchmark.seconds_an_expert(work, [0, 1], 3, as_bpw)
        assert len(list(tmp_path.glob(pattern))) == (4 if as_bpw else 2)
