import copy
import json
import os
import time
import tracemalloc
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_laguna.checkpoint.layouts.published.tier_map import (
    LayerPlan,
    TierMap,
    read_tier_map,
    write_tier_map,
)
from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.random_model import LAGUNA_S, RandomLaguna

SPEC = RandomLaguna(num_experts=4).spec
LAYER = {"hot_encoding": "nvfp4", "tail_encoding": "trellis3"}
PUBLISHED = {
    "tier": "TR3",
    "coverage_gate": {"passed": True},
    "bit_budget": {
        **LAYER,
        "hot_weight_bits": 4,
        "tail_weight_bits": 3,
        "hot_experts_per_sparse_layer": 1,
        "tail_experts_per_sparse_layer": 3,
        "target_average_weight_bits": 3.25,
        "nominal_average_weight_bits": 3.25,
        "budget_passed": True,
    },
    "layers": {
        "1": {"hot_experts": [2], "tail_experts": [3, 0, 1], **LAYER},
        "2": {"hot_experts": [0], "tail_experts": [1, 2, 3], **LAYER},
    },
}
PLANS = {1: LayerPlan((2,), (3, 0, 1), 3), 2: LayerPlan((0,), (1, 2, 3), 3)}
DROP = object()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("maps") / "map.json"


@pytest.fixture(scope="module")
def read(path):
    def read_map(content):
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_tier_map(path, SPEC)

    return read_map


def changed(changes):
    document = copy.deepcopy(PUBLISHED)
    for place, value in changes.items():
        *parents, key = place.split("/")
        node = document
        for parent in parents:
            node = node[parent]
        if value is DROP:
            del node[key]
        else:
            node[key] = value
    return document


def spelled(value, spell):
    if isinstance(value, dict):
        return {key: spelled(item, spell) for key, item in value.items()}
    return [spelled(item, spell) for item in value] if isinstance(value, list) else spell(value)


TEXT = json.dumps(PUBLISHED, indent=2)
SPELLINGS = {
    "plain": PUBLISHED,
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "lower-case tier": changed({"tier": "tr3"}),
    "strings": spelled(PUBLISHED, str),
    "floats": spelled(PUBLISHED, lambda value: float(value) if type(value) is int else value),
    "exponents": spelled(PUBLISHED, lambda it: f" {it:e} " if type(it) in (int, float) else it),
    "no kept layers": changed({"kept_layers": None, "conversion_id": None}),
    "padded layers": TEXT.replace('"1":', '"01":').encode(),
    "extra fields": changed({"notes": [{}], "layers/1/saliency": "reap", "calibration": "c4"}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_map(read, spelling):
    tier_map = read(SPELLINGS[spelling])
    assert (tier_map.tier, tier_map.layers) == ("TR3", PLANS)
    assert tier_map.fingerprint == TierMap("TR3", PLANS).fingerprint


def test_we_write_the_published_layout(path):
    write_tier_map(path, TierMap("TR3", PLANS))
    assert json.loads(path.read_text()) == {"format_version": 1, **PUBLISHED}


@pytest.mark.parametrize(("tier", "row"), [("TR3", (64, 192, 3.25)), ("TR2", (96, 160, 2.75))])
def test_laguna_s_gets_the_published_budget(path, tier, row):
    model = replace(LAGUNA_S, tier=tier)
    write_tier_map(path, model.tier_map())
    budget = json.loads(path.read_text())["bit_budget"]
    keys = "hot_experts_per_sparse_layer", "tail_experts_per_sparse_layer"
    assert tuple(budget[key] for key in (*keys, "target_average_weight_bits")) == row
    assert read_tier_map(path, model.spec) == model.tier_map()


def test_a_custom_map_keeps_all_that_was_written(path):
    plans = {1: LayerPlan((), (0, 1, 2, 3), 2, (0.5, 1, 2, 3), (9, 8, 7, 6))}
    plans[3] = LayerPlan((3, 2, 1, 0), (), 4)
    tier_map = TierMap("custom", plans, (2,), {"passed": True, "least": 6}, {"n": 1}, "ab", "cd")
    write_tier_map(path, tier_map)
    assert read_tier_map(path, RandomLaguna(num_experts=4, sparse_layers=3).spec) == tier_map


def test_a_named_tier_takes_its_counts_from_its_own_budget(path):
    plans = dict.fromkeys((1, 2), LayerPlan((0, 1), (2, 3), 3))
    write_tier_map(path, TierMap("TR3", plans))
    assert read_tier_map(path, SPEC).layers == plans


def test_the_fingerprint_follows_meaning_and_not_order():
    original = TierMap("TR3", PLANS)
    shuffled = {2: PLANS[2], 1: LayerPlan((2,), (0, 1, 3), 3)}
    assert replace(original, layers=shuffled).fingerprint == original.fingerprint
    others = [
        replace(original, layers={1: PLANS[2], 2: PLANS[1]}),
        replace(original, layers={**PLANS, 1: replace(PLANS[1], bits=2)}),
        replace(original, base_fingerprint="x"),
        replace(original, conversion_id="x"),
    ]
    assert len({tier_map.fingerprint for tier_map in [original, *others]}) == 5


FAULTS = [
    ({"format_version": 2}, "upgrade sglang-laguna"),
    ({"tier": "TR4"}, "TR2, TR3 or custom"),
    ({"tier": "../../tr3"}, "TR2, TR3 or custom"),
    ({"tier": "TR2"}, "must be trellis2 in TR2"),
    ({"coverage_gate/passed": False}, "coverage gate did not pass"),
    ({"coverage_gate/passed": "false"}, "coverage gate did not pass"),
    ({"coverage_gate": DROP}, "coverage_gate is missing"),
    ({"bit_budget": DROP}, "bit_budget is missing"),
    ({"bit_budget/budget_passed": False}, "budget_passed"),
    ({"bit_budget/budget_passed": False, "tier": "custom"}, "budget_passed"),
    ({"bit_budget/tail_weight_bits": 2}, "tail_weight_bits is 2.0, but must be 3"),
    ({"bit_budget/hot_experts_per_sparse_layer": 2}, "but bit_budget says 2 and 3"),
    ({"bit_budget/tail_experts_per_sparse_layer": 10**18}, f"says 1 and {10**18}"),
    ({"bit_budget/nominal_average_weight_bits": 3.0}, "must be 3.25"),
    ({"bit_budget/nominal_average_weight_bits": float("nan")}, "a finite number"),
    ({"bit_budget/target_average_weight_bits": 3.0}, "at least the actual 3.25"),
    ({"layers/2": DROP}, "no entry for sparse layer 2"),
    ({"layers/0": PUBLISHED["layers"]["1"]}, "layer 0, which is dense"),
    ({"layers/01": PUBLISHED["layers"]["1"]}, "layer 1 appears twice"),
    ({"layers/999999999999": PUBLISHED["layers"]["1"]}, "from 0 to 2"),
    ({"layers/1/tail_experts": [3, 0]}, "lists expert 1 0 times"),
    ({"layers/1/tail_experts": [3, 0, 1, 2]}, "lists expert 2 2 times"),
    ({"layers/1/tail_experts": [-1, 0, 1]}, "from 0 to 3"),
    ({"layers/1/tail_experts": [4, 0, 1]}, "from 0 to 3"),
    ({"layers/1/tail_experts": [3, 0, True]}, "layers.1.tail_experts.2 is True"),
    ({"layers/1/tail_experts": [3, 0, 1.5]}, "layers.1.tail_experts.2 is 1.5"),
    ({"layers/1/hot_encoding": "mxfp4"}, "must be nvfp4"),
    ({"layers/1/tail_encoding": "trellis2"}, "must be trellis3 in TR3"),
    ({"layers/1/tail_encoding": "trellis5", "tier": "custom"}, "one of trellis2"),
    ({"kept_layers": [2], "layers/2": DROP}, "needs the tier custom"),
    ({"kept_layers": [2], "tier": "custom"}, "both layers and kept_layers"),
    ({"kept_layers": [1, 2], "layers": {}, "tier": "custom"}, "no hybrid layer"),
]


@pytest.mark.parametrize(("changes", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_fault_is_refused_with_the_file_and_the_cause(read, path, refused, changes, cause):
    with refused(path, cause):
        read(changed(changes))


HOSTILE = {
    "nested too deeply": lambda: b'{"a":' + b"[" * 400_000 + b"]" * 400_000 + b"}",
    "too deeply": lambda: b'{"b":"' + b"]" * 200_000 + b'","a":' + b"[" * 200_000,
    "more than 1,000,000 values": lambda: b'{"layers":[' + b"0," * 30_000_000 + b"0]}",
    "not valid JSON": lambda: b'{"tier":' + b"9" * 10_000_000 + b"}",
    "at most 16384": lambda: json.dumps(changed({"layers/1/hot_experts": [0] * 900_000})).encode(),
    "appears twice": lambda: TEXT.replace('"2":', '"1":').encode(),
    "must be an object": lambda: b"[]",
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_a_hostile_map_is_refused_within_a_second(path, refused, cause):
    path.write_bytes(HOSTILE[cause]())
    start = time.process_time()
    with refused(path, cause):
        read_tier_map(path, SPEC)
    assert time.process_time() - start < 1


def test_a_huge_map_is_refused_unread(tmp_path, refused):
    (path := tmp_path / "map.json").touch()
    os.truncate(path, 64_000_001)
    tracemalloc.start()
    with refused(path, "larger than 64 MB"):
        read_tier_map(path, SPEC)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_a_pipe_is_refused_without_blocking(tmp_path, refused):
    os.mkfifo(path := tmp_path / "map.json")
    with refused(path, "not a regular file"):
        read_tier_map(path, SPEC)


def places(node, prefix=""):
    for key, value in node.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from places(value, f"{prefix}{key}/")


PLACES = [*places(PUBLISHED), "kept_layers", "format_version", "conversion_id", "layers/1/saliency"]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
VALUES = st.recursive(
    SCALARS | st.sampled_from([10**400, "1e999", "٢", "custom", "trellis4", 0, 1, 2, 3]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def assert_sound_or_refused(read, content):
    with suppress(LagunaError):
        tier_map = read(content)
        assert sorted([*tier_map.layers, *tier_map.kept_layers]) == [1, 2]
        for plan in tier_map.layers.values():
            assert sorted(plan.hot + plan.tail) == [0, 1, 2, 3] and plan.bits in (2, 3, 4)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from(["TR3", "custom"]), st.sampled_from(PLACES), VALUES)
def test_fuzzed_fields(read, tier, place, value):
    assert_sound_or_refused(read, changed({"tier": tier} | {place: value}))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, len(TEXT)), st.integers(0, 8), st.binary(max_size=4))
def test_fuzzed_bytes(read, start, length, patch):
    data = TEXT.encode()
    assert_sound_or_refused(read, data[:start] + patch + data[start + length :])
