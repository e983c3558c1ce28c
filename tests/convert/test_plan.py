import hashlib
from dataclasses import replace

import pytest

from sglang_laguna.checkpoint.float4 import hot_expert_bytes
from sglang_laguna.checkpoint.layouts.published.budget import tail_expert_bytes
from sglang_laguna.convert.settings import (
    CalibrationSettings,
    PlanOptions,
    conversion_id,
    parse_layers,
)
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages.plan import plan
from sglang_laguna.convert.stages.plan_tiers import split_by_saliency
from sglang_laguna.convert.work.folder import LayerSplit, LayerStats, Work
from sglang_laguna.convert.work.records import write_record
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import write_json
from sglang_laguna.units import GIB
from tests.convert.cases import LAGUNA

SPEC = LAGUNA.spec
HOT, TAIL = hot_expert_bytes(SPEC), tail_expert_bytes(SPEC, 2, 2)


@pytest.fixture
def planned(sources, tmp_path):
    """Layer 2's outputs are far larger than layer 1's, but its experts are much alike."""
    work = Work(tmp_path)
    write_json(work.config_path, Source(sources()).config)
    write_record(work.calibration_path, CalibrationSettings("source", "text", 900, 100))
    work.layer(1).write_stats(LayerStats([1, 90, 2, 50], [900, 5, 30, 900], 1, [1] * 4))
    work.layer(2).write_stats(LayerStats([5e9, 4e9, 6e9, 3e9], [900] * 4, 1, [1] * 4))

    def run(accept=False, min_routed_tokens=10, **options):
        options = options if "expert_gib" in options else options | {"tier": "TR3"}
        settings = PlanOptions(min_routed_tokens=min_routed_tokens, **options).resolve(SPEC)
        write_record(work.plan_path, settings)
        plan(Source(sources()), work, settings, [1, 2], split_by_saliency, accept)
        return [work.layer(layer).split() for layer in settings.converted_layers(SPEC)]

    return run


def test_the_most_salient_experts_stay_hot_however_few_their_tokens(planned):
    assert planned() == [LayerSplit([1], [0, 2, 3], []), LayerSplit([2], [0, 1, 3], [])]


@pytest.mark.parametrize("saliency", [[1, 2, 3], [1, 2, 3, float("nan")], [1, 2, 3, "4"]])
def test_damaged_statistics_rank_nothing(planned, tmp_path, saliency):
    Work(tmp_path).layer(2).write_stats(LayerStats(saliency, [900] * 4, 1, [1] * 4))
    with pytest.raises(LagunaError, match=r"stats\.json is damaged"):
        planned()


def test_hot_layers_have_no_tail_and_kept_layers_no_split(planned):
    assert planned(hot_layers="1", keep_layers="2") == [LayerSplit([0, 1, 2, 3], [], [])]


@pytest.mark.parametrize(
    ("spare", "hot"),
    [(0.5, [[], []]), (1.5, [[1], []]), (3.5, [[1, 3], [2]]), (99, [[0, 1, 2, 3]] * 2)],
)
def test_a_budget_goes_to_the_experts_that_stand_out_in_their_layer(planned, spare, hot):
    gib = (8 * TAIL + spare * (HOT - TAIL)) / GIB
    assert [split.hot for split in planned(True, expert_gib=gib, bits=2)] == hot


def test_kept_layers_count_against_a_budget(planned):
    with pytest.raises(LagunaError, match="too little: at 2 bits these experts take at least"):
        planned(expert_gib=(8 * TAIL + 100) / GIB, bits=2, keep_layers="2")


def test_the_gate_names_the_expert_and_the_ways_out(planned, tmp_path):
    message = r"1 of 6 tail experts .* 31 .*expert 2 of layer 1 got 30.*--accept-uncal.*--tokens"
    with pytest.raises(LagunaError, match=message):
        planned(min_routed_tokens=31)
    assert not list(tmp_path.rglob("split.json"))
    assert planned(True, min_routed_tokens=31)[0].uncalibrated == [2]


@pytest.mark.parametrize(
    ("options", "tier"),
    [
        ({"tier": "TR3"}, "TR3"),
        ({"tier": "tr2"}, "TR2"),
        ({"tier": "TR2", "hot_layers": "1"}, "custom"),
        ({"tier": "TR3", "keep_layers": "1"}, "custom"),
        ({"expert_gib": 1.0}, "custom"),
    ],
)
def test_only_a_plain_tier_keeps_its_name(options, tier):
    assert PlanOptions(**options).resolve(SPEC).map_tier == tier


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tier": "TR4"}, "TR2 or TR3"),
        ({"tier": "TR3", "expert_gib": 1.0}, "only one"),
        ({"bits": 2}, "--bits goes with"),
        ({"bpw": 3.0, "tier": "TR3"}, "only one"),
        ({"bpw": 1.4}, "from 1.5 to 8"),
        ({"bpw": float("nan")}, "from 1.5 to 8"),
        ({"tier": "TR3", "linear_bits": 6}, "--linear-bits goes with --bpw"),
        ({"bpw": 3.0, "linear_bits": 12}, "from 1 to 8, or 16"),
        ({"bpw": 3.0, "linear_bits": 0}, "from 1 to 8, or 16"),
        ({"tier": "TR3", "rates": "3"}, "--rates goes with --bpw"),
        ({"tier": "TR3", "half_rates": False}, "--half-rates goes with --bpw"),
        ({"bpw": 3.0, "rates": "3,4.5", "codebook": "pair"}, "only half rates"),
        ({"bpw": 3.0, "rates": "2,5;3"}, "as in 2,3,4"),
        ({"bpw": 3.0, "codebook": "mcg"}, "mul1 or pair"),
        ({"tier": "TR3", "codebook": "pair"}, "--codebook goes with --bpw"),
        ({"bits": 5, "expert_gib": 1.0}, "2, 3 or 4"),
        ({"expert_gib": float("nan")}, "positive"),
        ({"hot_layers": "1", "keep_layers": "1"}, "layer 1 is in both"),
        ({"keep_layers": "1-2"}, "no layer to convert"),
        ({"hot_layers": "0"}, "routed experts are in layers 1-2"),
        ({"hot_layers": "1-3"}, "does not fit"),
        ({"hot_layers": "2-1"}, "does not fit"),
        ({"keep_layers": "1;2"}, "as in 1,4-7"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(LagunaError, match=message):
        PlanOptions(**options).resolve(SPEC)


def test_options_that_are_left_out_keep_their_recorded_values():
    recorded = PlanOptions(expert_gib=1.0, bits=2, hot_layers="1").resolve(SPEC)
    assert PlanOptions().resolve(SPEC, recorded) == recorded
    assert PlanOptions(expert_gib=2.0).resolve(SPEC, recorded) == replace(recorded, expert_gib=2.0)
    assert PlanOptions("TR3", hot_layers="none").resolve(SPEC, recorded) == PlanOptions(
        "TR3"
    ).resolve(SPEC)


def test_new_settings_change_the_id_only_when_they_are_used():
    calibration = CalibrationSettings("source", "text", 900, 100)
    released = '[{"row_length": 100, "source": "source", "text": "text", "tokens": 900}, '
    released += '{"bits": 3, "expert_gib": null, "hot_layers": [], "keep_layers": [], '
    released += '"min_routed_tokens": 256, "tier": "TR3"}]'
    choices = (
        {"tier": "TR3", "compensate": False},
        {"tier": "TR3"},
        {"bpw": 3},
        {"bpw": 3.1},
        {"bpw": 3, "rates": "3"},
    )
    ids = [conversion_id(calibration, PlanOptions(**options).resolve(SPEC)) for options in choices]
    assert ids[0] == hashlib.sha256(released.encode()).hexdigest()[:16]
    assert len(set(ids)) == len(choices)


@pytest.mark.parametrize("text", ["1,2", " 2 , 1 ", "0-2", "ALL"])
def test_layer_lists(text):
    assert parse_layers("--layers", text, SPEC) == [1, 2]
