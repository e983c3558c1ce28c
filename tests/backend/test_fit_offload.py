"""`sglang-laguna fit` for a model that is larger than the card."""

import re

import pytest

from sglang_laguna.testing.random_model import LAGUNA_S
from sglang_laguna.testing.writers import write_config, write_hybrid
from tests.backend.test_fit import GIB, fit, run

pytestmark = pytest.mark.in_sglang


def test_it_names_the_least_value_that_fits_and_the_host_memory(tmp_path):
    write_hybrid(LAGUNA_S, tmp_path, weights=False)
    card = "--gpu-gib 32 --context 30000"
    refusal = str(run(tmp_path, card).exception)
    named = re.search(r"--cpu-offload-gb (\d+) or more.* needs (\S+) GiB of host memory", refusal)
    least, host = int(named[1]), float(named[2])
    # Two of the 47 layers' shares lie in the staging buffers.
    assert host == pytest.approx(least * 47 / 45, abs=0.06)

    line = "-- --kv-cache-dtype auto --cpu-offload-gb"
    enough, short = (fit(tmp_path, f"{card} {line} {it}") for it in (least, least - 1))
    assert enough["fits"] and not short["fits"] and short["least_offload"]["gib"] == least
    assert short["bfloat16"]["expert_bytes"] - enough["bfloat16"]["expert_bytes"] == GIB
    assert enough["offload"]["most_host_bytes"] == 47 * 256 * 3 * 3072 * 1024 * 3.375 / 8
    assert "The most is 42" in str(run(tmp_path, f"{card} --cpu-offload-gb 43").exception)

    spark = "--gpu-gib 40 --unified-memory"
    assert fit(tmp_path, spark)["least_offload"] is None
    assert "share one memory" in str(run(tmp_path, f"{spark} --cpu-offload-gb 8").exception)


@pytest.mark.thorough
def test_it_raises_the_largest_bpw(tmp_path):
    write_config(LAGUNA_S, tmp_path, {})
    less, more = (
        fit(tmp_path, f"--gpu-gib 32 --cpu-offload-gb {it}")["bfloat16"] for it in (8, 21)
    )
    weights = 47 * 256 * 3 * 3072 * 1024
    assert more["bpw"] - less["bpw"] == pytest.approx(13 * GIB * 8 / weights, abs=0.1)
