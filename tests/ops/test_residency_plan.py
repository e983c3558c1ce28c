"""Dividing a rank's experts between the card and the host."""

from math import inf

import pytest

from sglang_laguna.ops.residency.plan import most_freed_bytes, plan_residency
from sglang_laguna.ops.residency.reference import Policy

SIZES = {layer: [30, 30, 30, 45] * 8 for layer in range(1, 11)}
LAYER, TOTAL = 1080, 10800


@pytest.mark.parametrize("freed", [1, 2000, 5000, TOTAL - 2 * LAYER])
def test_the_card_holds_that_much_less_with_the_cache_counted_in(freed):
    plan = plan_residency(SIZES, freed, inf)
    absent = [sum(SIZES[index][it] for it in layer.absent) for index, layer in plan.layers.items()]
    on_card = TOTAL - sum(absent) + 2 * max(absent)
    assert TOTAL - freed - 45 < on_card == plan.card_bytes <= TOTAL - freed
    assert max(absent) - min(absent) <= 45


def test_the_card_keeps_room_for_two_layers():
    assert most_freed_bytes(SIZES) == TOTAL - 2 * LAYER
    assert plan_residency(SIZES, TOTAL - 2 * LAYER + 1, inf) is None
    assert most_freed_bytes({0: [8, 8], 1: [8, 8]}) == 0


def test_each_size_keeps_its_share_of_the_cache():
    layer = plan_residency(SIZES, 4 * LAYER, inf).layers[1]
    assert sorted(layer.sizes[expert] for expert in layer.absent) == [30] * 12 + [45] * 4


def test_a_short_host_shrinks_the_cache():
    ample, short, least = (plan_residency(SIZES, 4000, host) for host in (inf, 7000, 0))
    assert ample.host_bytes == TOTAL and ample.cache_bytes == ample.card_bytes
    assert 7000 - 30 < short.host_bytes <= 7000
    assert least.host_bytes == least.absent_bytes and least.cache_bytes == 2 * least.buffer_bytes
    assert ample.card_bytes == short.card_bytes == least.card_bytes
    assert all(it.absent <= it.on_host for it in short.layers.values())


def test_a_record_keeps_the_busiest_on_the_card():
    sizes = dict.fromkeys(range(4), (10,) * 6)
    shares = dict.fromkeys(sizes, (0.3, 0.1, 0.9, 0.0, 0.5, 0.2))
    layer = plan_residency(sizes, 40, 160, shares).layers[2]
    assert (layer.absent, layer.on_host) == ({3, 1}, {3, 1, 5, 0})


def test_a_miss_evicts_only_an_idle_expert_of_its_size_that_is_used_less():
    # Expert 0 has another size, 1 no copy on the host, and 2 is used in the same step.
    sizes, homes, places = [2, 1, 1, 1, 1, 1], [1, 0, 1, 1, 1, 1], [10, 11, 12, 13, 0, 0]
    policy = Policy(sizes, homes, places, [0, 0, 0, 6000, 0, 0], decay_shift=4)
    policy.step({2, 4})
    assert policy.places == [10, 11, 12, 13, 0, 0]
    policy.step({2, 4, 5})
    assert policy.places == [10, 11, 12, 0, 13, 0]
