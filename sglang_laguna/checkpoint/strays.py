"""The tensors of a hybrid layer's experts that no matrix takes, and that SGLang never sees."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS, MODELOPT
from sglang_laguna.checkpoint.others import WEIGHT_SCALES
from sglang_laguna.checkpoint.stored import StoredExpert, matrices_of
from sglang_laguna.checkpoint.trellis import TRELLIS_SUFFIXES, has_trellis
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.tensor_folder import TensorFolder

# Activations stay in 16 bits, and config.json gives the sizes.
NEEDLESS = (COMPRESSED_TENSORS.input_scale, MODELOPT.input_scale, "weight_shape")
_WEIGHTS = ("weight", "weight_packed")


def refuse_strays(
    tensors: TensorFolder, spec: ModelSpec, experts: Sequence[StoredExpert], names: Iterable[str]
) -> None:
    """An expert's other form is no stray: the layout has chosen between the two."""
    used = {
        it.name for matrix in matrices_of(experts) for it in (*matrix.tensors, matrix.marker) if it
    }
    used.update(bias.name for expert in experts for bias in expert[0].biases)
    for name in (name for name in names if name not in used):
        tensor = spec.parse(name)
        assert tensor
        prefix, last = name.removesuffix(f".{tensor.suffix}"), name.rpartition(".")[2]
        if isinstance(experts[tensor.expert][0].matrices[0].encoding, Trellis):
            has_original = any(f"{prefix}.{suffix}" in tensors for suffix in _WEIGHTS)
            is_other_form = has_original and tensor.suffix in (*_WEIGHTS, *WEIGHT_SCALES)
        else:
            module = name.rpartition(".")[0]
            is_other_form = has_trellis(tensors, module) and last in TRELLIS_SUFFIXES
        if not (is_other_form or tensor.suffix in NEEDLESS):
            raise tensors[name].fault(
                "is not part of its expert's matrices; per-channel input scales, other codebooks, "
                "and expert biases in a model that has none are not supported."
            )
