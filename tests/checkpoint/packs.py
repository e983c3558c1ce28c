"""Small packs in each third-party layout, with weights that none of our code decoded.

Their trellises are shuffles of tiles that exllamav3 decoded, and every name is spelled out here.
"""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

GOLDEN = Path(__file__).parents[1] / "golden"
HIDDEN, EXPERTS = 256, 4
MARKERS = {"mcg": 0xCBAC1FED - 2**32, "mul1": 0x83DCD12D - 2**32}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
EXL3 = {"quant_method": "exl3", "bits": "mixed_tensor", "scope": "glm53_routed_experts_only"}
SLICED = {
    "format": "exl3-trellis",
    "bits": "mixed",
    "codebook": "mcg",
    "tp": 4,
    "moe_layers": [0, 0],
}


@cache
def tiles(kind):
    """Sixteen tiles' codes, and their values as `[in, out]`."""
    golden = load_file(GOLDEN / "tiles.safetensors")
    values = golden[f"{kind}/inner"].double().view(2, 16, 8, 16).transpose(1, 2)
    return golden[f"{kind}/trellis"].flatten(0, 1), values.flatten(0, 1)


@cache
def rotation(size):
    signs = [[(-1) ** (row & column).bit_count() for column in range(128)] for row in range(128)]
    return torch.block_diag(*[torch.tensor(signs).double() / 128**0.5] * (size // 128))


class Pack:
    """One sparse layer. `expected[expert]` is gate, up and down, as `nn.Linear` holds them."""

    def __init__(self, width, **config):
        self.width, self.rng = width, torch.Generator().manual_seed(0)
        self.experts = "model.layers.0.mlp.experts"
        self.projections = PROJECTIONS
        self.shards = ["model-0.safetensors", "model-1.safetensors"]
        self.tensors, self.expected = {"model.norm.weight": torch.ones(HIDDEN).bfloat16()}, {}
        self.config = {
            "model_type": "qwen3_moe",
            "num_hidden_layers": 1,
            "hidden_size": HIDDEN,
            "moe_intermediate_size": width,
            "num_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "num_attention_heads": 12,
        } | config

    def vector(self, size, gain=1.0):
        return (gain * torch.randn(size, generator=self.rng)).half()

    def trellis(self, prefix, kind, outputs, inputs, suh=None, svh=None):
        """A vector that is given is not stored."""
        codes, values = tiles(kind)
        choice = torch.randint(16, (inputs // 16, outputs // 16), generator=self.rng)
        self.tensors[f"{prefix}.trellis"] = codes[choice]
        if (codebook := kind.split("/")[0]) in MARKERS:
            self.tensors[f"{prefix}.{codebook}"] = torch.tensor(MARKERS[codebook]).int()
        if suh is None:
            suh = self.tensors[f"{prefix}.suh"] = self.vector(inputs, 0.05)
        if svh is None:
            svh = self.tensors[f"{prefix}.svh"] = self.vector(outputs)
        inner = values[choice].transpose(1, 2).reshape(inputs, outputs)
        return (suh.double()[:, None] * (rotation(inputs) @ inner @ rotation(outputs)) * svh).T

    def add_tail(self, expert, kinds, ranks=None, shared=None):
        """`ranks` lists its slices' widths, and `shared` each slice's hidden-side vectors."""
        kinds = [kinds] * 3 if isinstance(kinds, str) else kinds
        slices = []
        for rank, width in enumerate(ranks or [-(-self.width // 128) * 128]):
            ending = f".rank{rank}" if ranks else ""
            gate, up, down = (f"{self.experts}.{expert}.{p}{ending}" for p in self.projections)
            vectors = shared[rank] if shared else [None] * 3
            slices.append(
                (
                    self.trellis(gate, kinds[0], width, HIDDEN, suh=vectors[0]),
                    self.trellis(up, kinds[1], width, HIDDEN, suh=vectors[1]),
                    self.trellis(down, kinds[2], HIDDEN, width, svh=vectors[2]).T,
                )
            )
        gate, up, down = (torch.cat(parts)[: self.width] for parts in zip(*slices, strict=True))
        self.expected[expert] = gate, up, down.T

    def add_hot(self, expert, maker):
        shapes = [(self.width, HIDDEN), (self.width, HIDDEN), (HIDDEN, self.width)]
        self.expected[expert] = [
            self.floats(f"{self.experts}.{expert}.{projection}", maker, *shape)
            for projection, shape in zip(self.projections, shapes, strict=True)
        ]

    def floats(self, prefix, maker, outputs, inputs):
        nibbles = torch.randint(16, (outputs, inputs), generator=self.rng)
        codes = (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)
        if maker.startswith("mxfp4"):
            exponents = torch.randint(119, 124, (outputs, inputs // 32), generator=self.rng).byte()
            stored = {"weight": codes, "weight_scale": exponents}
            if maker == "mxfp4-deepseek":
                stored = {
                    "weight": codes.view(torch.int8),
                    "scale": exponents.view(torch.float8_e8m0fnu),
                }
            scales = (2.0 ** (exponents.double() - 127)).repeat_interleave(32, 1)
        else:
            blocks = (400 * torch.rand(outputs, inputs // 16, generator=self.rng)).to(
                torch.float8_e4m3fn
            )
            stored = {"weight": codes, "weight_scale_2": torch.tensor(2.0**-13)}
            if maker == "compressed-tensors":
                stored = {"weight_packed": codes, "weight_global_scale": torch.tensor([2.0**13])}
            stored["weight_scale"] = blocks
            scales = blocks.double().repeat_interleave(16, 1) * 2.0**-13
        self.tensors |= {f"{prefix}.{suffix}": tensor for suffix, tensor in stored.items()}
        return E2M1[nibbles] * scales

    def write(self, folder, **files):
        """Neighbouring tensors go to different shards."""
        folder.mkdir(exist_ok=True)
        names = sorted(self.tensors)
        shards = {shard: names[part :: len(self.shards)] for part, shard in enumerate(self.shards)}
        for shard, held in shards.items():
            (folder / shard).parent.mkdir(exist_ok=True)
            save_file({name: self.tensors[name].clone() for name in held}, folder / shard)
        index = {"weight_map": {name: shard for shard, held in shards.items() for name in held}}
        for name, value in (
            {"config": self.config, "model.safetensors.index": index} | files
        ).items():
            (folder / f"{name}.json").write_text(json.dumps(value))
        return folder

    def output(self, x, weights, ids):
        out = torch.zeros(x.shape, dtype=torch.float64)
        for expert, (gate, up, down) in self.expected.items():
            activation = torch.nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)
            out += (weights * (ids == expert)).sum(1, keepdim=True) * (activation @ down.T)
        return out


def experts_only(width=512, **config):
    pack = Pack(width, quantization_config=dict(EXL3), **config)
    pack.add_tail(0, "mcg/4")
    pack.add_tail(1, ["mul1/2.5", "mul1/1.5", "3inst/5"])
    pack.add_tail(2, ["mul1/3", "mcg/8", "mul1/3.5"])
    pack.add_tail(3, "3inst/1")
    return pack


def experts_only_with_hot(width=512):
    pack = Pack(width, quantization_config=dict(EXL3))
    pack.add_tail(0, "mul1/3")
    for expert, maker in enumerate(["compressed-tensors", "mxfp4", "modelopt"], 1):
        pack.add_hot(expert, maker)
    return pack


def sliced_with_hot():
    stale = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": []}
    pack = Pack(512, hybrid_tr3_tail=SLICED | {"bits": 3}, quantization_config=stale)
    pack.add_hot(2, "modelopt")
    for expert in (0, 1, 3):
        pack.add_tail(expert, "mcg/3", [128] * 4)
    return pack


def sliced_by_rate(ranks=(256,) * 4):
    pack = Pack(sum(ranks), hybrid_tr3_tail=dict(SLICED))
    for expert, bits in enumerate([3, 4, 4, 3]):
        pack.add_tail(expert, f"mcg/{bits}", ranks)
    return pack


def shared_h():
    pack = Pack(512, hybrid_tr3_tail=SLICED | {"rotation_layout": "shared_h_v1"})
    shared = [[pack.vector(HIDDEN, gain) for gain in (0.05, 0.05, 1)] for _ in range(4)]
    for rank, vectors in enumerate(shared):
        ends = f"gate_proj.rank{rank}.suh", f"up_proj.rank{rank}.suh", f"down_proj.rank{rank}.svh"
        pack.tensors |= {
            f"{pack.experts}.shared_h.{e}": v for e, v in zip(ends, vectors, strict=True)
        }
    for expert, bits in enumerate([3, 4, 3, 3]):
        pack.add_tail(expert, f"mcg/{bits}", [128] * 4, shared)
    return pack


def r7_shared():
    described = {"quant_method": "modelopt", "r7_routed_experts": {"codebook": "mcg"}}
    pack = Pack(512, quantization_config=described)
    front, back = pack.vector(HIDDEN, 0.05), pack.vector(HIDDEN)
    pack.tensors[f"{pack.experts}.r7_shared.gate_up_suh"] = front
    pack.tensors[f"{pack.experts}.r7_shared.down_svh"] = back
    for expert in range(EXPERTS):
        pack.add_tail(expert, ["mcg/3", "mcg/4", "mcg/3"], shared=[[front, front, back]])
    return pack


def selective():
    described = {"quant_method": "exl3_selective_tp4", "trellis_k": 3, "mcg": True}
    pack = Pack(512, quantization_config=described | {"tensor_parallel_size": 4})
    pack.shards = ["layers/layer-00-part-0.safetensors", "retained/retained-0.safetensors"]
    for expert in range(EXPERTS):
        pack.add_tail(expert, "mcg/3", [128] * 4)
    return pack


def zero(stored, start=0, count=None):
    """Leave a hole in a tensor, in its file. Returns that file."""
    with stored.path.open("r+b") as file:
        file.seek(stored.info.offset + start)
        file.write(bytes(stored.info.nbytes - start if count is None else count))
    return stored.path


def old_signs():
    """`su` and `sv` have a bit for each channel, the lowest first, which is set for -1."""
    pack = Pack(512, quantization_config={"quant_method": "exl3", "bits": 3.0})
    for expert in range(EXPERTS):
        pack.expected[expert] = []
        for name, shape in zip(PROJECTIONS, [(512, HIDDEN)] * 2 + [(HIDDEN, 512)], strict=True):
            prefix, signs = f"{pack.experts}.{expert}.{name}", []
            for side, size in zip(("sv", "su"), shape, strict=True):
                bits = torch.randint(2, (size // 16, 16), generator=pack.rng)
                pack.tensors[f"{prefix}.{side}"] = (bits << torch.arange(16)).sum(1).short()
                signs.append(1.0 - 2 * bits.flatten())
            pack.expected[expert].append(pack.trellis(prefix, "3inst/3", *shape, *signs[::-1]))
    return pack


PACKS = {
    "experts-only": experts_only,
    "padded": lambda: experts_only(704),
    "hot": experts_only_with_hot,
    "padded-hot": lambda: experts_only_with_hot(704),
    "sliced-hot": sliced_with_hot,
    "sliced-by-rate": sliced_by_rate,
    "sliced-unevenly": lambda: sliced_by_rate((384, 256, 128)),
    "shared-h": shared_h,
    "r7-shared": r7_shared,
    "selective": selective,
    "old-signs": old_signs,
}
