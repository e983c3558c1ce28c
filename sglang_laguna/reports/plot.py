"""The picture that `sglang-laguna inspect --plot` draws."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.summary import Summary
from sglang_laguna.storage.files import errors_at

_FAINTEST_SHARE = 1e-5


def plot_summary(summary: Summary, path: Path) -> None:
    """Each expert's bits and, where it was recorded, its share of its layer's saliency."""
    try:
        from matplotlib import colormaps
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise LagunaError("--plot needs matplotlib; run `pip install matplotlib`.") from None

    shape = summary.layers[-1].layer + 1, summary.num_experts
    kinds, shares = np.full(shape, np.nan), np.full(shape, np.nan)
    for layer in summary.layers:
        kinds[layer.layer, : len(layer.expert_bits)] = layer.expert_bits
        kinds[layer.layer, layer.hot_experts] = np.inf
        if layer.saliency and (total := sum(layer.saliency)) > 0:
            shares[layer.layer] = np.maximum(np.array(layer.saliency) / total, _FAINTEST_SHARE)
    panels = 1 if np.isnan(shares).all() else 2
    figure = Figure(figsize=(11, 4 * panels), layout="constrained")
    axes = figure.subplots(panels, squeeze=False)[:, 0]
    rates = sorted(set(kinds[np.isfinite(kinds)].tolist()))
    labels = [*(f"{rate:.3g} bits" for rate in rates), "Hot"]
    steps = np.where(np.isnan(kinds), np.nan, np.searchsorted(rates, kinds))
    colours = colormaps["cividis"].resampled(len(labels))
    image = axes[0].imshow(steps, aspect="auto", cmap=colours, vmin=-0.5, vmax=len(rates) + 0.5)
    figure.colorbar(image).set_ticks(range(len(labels)), labels=labels)
    title = summary.tier if summary.tier_map else summary.layout
    axes[0].set_title(f"{title}: {summary.bits_per_weight:.2f} bits a weight")
    if panels == 2:
        figure.colorbar(axes[1].imshow(shares, aspect="auto", norm=LogNorm()))
        axes[1].set_title("Share of the layer's saliency")
    for panel in axes:
        panel.set(xlabel="Expert", ylabel="Layer")
        panel.images[0].set_interpolation("nearest")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
    with errors_at(path):
        if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise LagunaError("the name must end in a picture format, such as .png or .svg.")
        figure.savefig(path, dpi=150)
