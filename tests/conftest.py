import gc
import os

import pytest
import torch

MOST_WORKERS = 4


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked thorough")
    parser.addoption(
        "--cold-servers", action="store_true", help="start each CPU server in new interpreters"
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Some GPU tests need the card to themselves, and each worker holds its own SGLang."""
    return 0 if torch.cuda.is_available() else min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def pytest_collection_finish():
    """Collections would otherwise walk all that torch and transformers have made, every time."""
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        left_out = [item for item in items if item.get_closest_marker("thorough")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
