"""Encode a cut Granite's experts with exllamav3, serve them, and compare with transformers."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from benchmarks.provenance import RESULTS, commit_to_record, file_stem
from benchmarks.real_weights.cut import TEXT, VOCABULARY, WEIGHTS
from benchmarks.real_weights.encode import RATES, Quantizer, Tensors, encode_experts, exllamav3_mul1
from sglang_laguna.backend import NAME
from sglang_laguna.bench.versions import versions
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.testing.check import Reference
from sglang_laguna.testing.network import loopback_only
from sglang_laguna.testing.packs import EXPERTS_ONLY
from sglang_laguna.testing.server import Process, start_server
from sglang_laguna.testing.tolerance import RECORDED_LOGPROB_LIMIT as LIMIT

_BLOCK = "model.layers.0.block_sparse_moe"
_STACKS = (f"{_BLOCK}.input_linear.weight", f"{_BLOCK}.output_linear.weight")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_FLAGS = (
    *("--moe-runner-backend", NAME, "--skip-tokenizer-init", "--disable-radix-cache"),
    *("--decode-log-interval", "8", "--mem-fraction-static", "0.9"),
    # The cut model's logits pass 50. In bfloat16 transformers itself is then off by 0.15.
    *("--dtype", "float16"),
)
_PROMPT_LENGTHS, _NEW_TOKENS = (8, 40, 200, 900), 16


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    prefill: torch.Tensor  # the log-probability of each token of the prompt but the first
    decode: torch.Tensor  # [steps, vocabulary]


def write_checkpoints(cut: Path, out: Path, quantize: Quantizer, device: str) -> float:
    """Write `encoded`, `decoded` and `control`, and return the weights' relative error.

    The control is `decoded` with each expert in its neighbour's place.
    """
    config, others = read_json(cut / "config.json"), load_file(cut / WEIGHTS)
    gate_up, down = (others.pop(name).to(device) for name in _STACKS)
    experts = encode_experts(gate_up, down, _expert_inputs(cut).to(device), quantize)
    stored = {
        f"{_BLOCK}.experts.{expert}.{projection}.{suffix}": tensor
        for expert, matrices in enumerate(experts)
        for projection, matrix in zip(_PROJECTIONS, matrices, strict=True)
        for suffix, tensor in matrix.stored.items()
    }
    decoded = (
        torch.stack([torch.cat([gate.decoded, up.decoded]) for gate, up, _ in experts]),
        torch.stack([matrices[-1].decoded for matrices in experts]),
    )

    def write(name: str, tensors: Tensors, **described: Any) -> None:
        write_json(out / name / "config.json", config | described)
        save_tensors(out / name / WEIGHTS, others | tensors)

    write("encoded", stored, quantization_config=EXPERTS_ONLY)
    for name, shift in (("decoded", 0), ("control", 1)):
        write(
            name, {key: stack.roll(shift, 0) for key, stack in zip(_STACKS, decoded, strict=True)}
        )
    source, result = (torch.cat([s.flatten() for s in pair]) for pair in ((gate_up, down), decoded))
    return float((result - source).norm() / source.float().norm())


def ask(server: Process, text: list[int]) -> list[Answer]:
    """One prompt at a time, and then all as a batch.

    One layer nearly always predicts its own input again, so the chosen token's log-probability
    is near 0 whatever the experts do. The whole vocabulary's are compared instead.
    """
    prompts = [text[-length:] for length in _PROMPT_LENGTHS]
    sampling = {"temperature": 0, "max_new_tokens": _NEW_TOKENS, "ignore_eos": True}
    answers = []
    for batch in (*([prompt] for prompt in prompts), prompts):
        body = {"input_ids": batch, "sampling_params": sampling, "return_logprob": True}
        body |= {"logprob_start_len": 0, "token_ids_logprob": list(range(VOCABULARY))}
        reply = server.post("/generate", body)
        if not reply.ok:
            raise LagunaError(f"The server answered {reply.status_code}: {reply.text[:300]}")
        for prompt, result in zip(batch, reply.json(), strict=True):
            found = result["meta_info"]
            tokens = [token for _, token, _ in found["output_token_logprobs"]]
            prefill = _values(found["input_token_logprobs"][1:])
            # The first new token comes from the prefill.
            decode = torch.stack([_values(step) for step in found["output_token_ids_logprobs"][1:]])
            answers.append(Answer(prompt, tokens, prefill, decode))
    return answers


@torch.no_grad()
def median_errors(answers: Sequence[Answer], checkpoint: Path) -> dict[str, float]:
    model = Reference(checkpoint).model
    errors: dict[str, list[torch.Tensor]] = {"prefill": [], "decode": []}
    for prompt, tokens, prefill, decode in answers:
        expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0].log_softmax(-1)
        errors["prefill"].append(expected[range(len(prompt) - 1), prompt[1:]] - prefill)
        errors["decode"].append((expected[len(prompt) :] - decode).flatten())
    return {
        phase: round(float(torch.cat(each).abs().median()), 4) for phase, each in errors.items()
    }


def measure(cut: Path, quantize: Quantizer, device: str, log: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        weight_error = write_checkpoints(cut, scratch, quantize, device)
        with loopback_only(), start_server(scratch / "encoded", device, log, _FLAGS) as server:
            server.wait_for()
            answers = ask(server, read_json(cut / TEXT)["tokens"])
        lines = server.output().splitlines()
        return {
            "rates": RATES,
            "weight_error": round(weight_error, 4),
            "log_lines": [line.partition("] ")[2] for line in lines if f"{NAME}: " in line],
            "decode_graphs": any("Decode" in line and "graph: True" in line for line in lines),
            "median_errors": median_errors(answers, scratch / "decoded"),
            "control_errors": median_errors(answers, scratch / "control"),
        }


def passed(figures: dict[str, Any]) -> bool:
    right = all(error <= LIMIT for error in figures["median_errors"].values())
    able_to_fail = all(error > LIMIT for error in figures["control_errors"].values())
    return right and able_to_fail and bool(figures["decode_graphs"])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.real_weights.check", description=__doc__
    )
    add = parser.add_argument
    add("cut", type=Path, help="a folder from benchmarks.real_weights.cut")
    add("--out", type=Path, default=RESULTS, help="the folder for <card>-real-weights.json")
    add("--log", type=Path, default=Path(tempfile.gettempdir(), "laguna-real-weights.log"))
    add("--commit", help="the code's commit, where git cannot tell")
    args = parser.parse_args(argv)
    commit = commit_to_record(parser, args.commit)
    if not (args.cut / TEXT).is_file():
        parser.error(f"{args.cut} has no {TEXT}: make it with benchmarks.real_weights.cut")
    if not torch.cuda.is_available():
        parser.error("this check needs a CUDA GPU")
    try:
        figures = measure(args.cut, exllamav3_mul1, "cuda", args.log)
    except LagunaError as error:
        print(error, file=sys.stderr)
        return 1
    card = torch.cuda.get_device_name()
    path = args.out / f"{file_stem(card)}-real-weights.json"
    write_json(path, {"card": card, "versions": versions(), "commit": commit, **figures})
    print(*(f"{name}: {value}" for name, value in figures.items()), sep="\n")
    print(f"{'Passed' if passed(figures) else 'FAILED'}, at a limit of {LIMIT}. Wrote {path}")
    return int(not passed(figures))


@torch.no_grad()
def _expert_inputs(cut: Path) -> torch.Tensor:
    model, seen = Reference(cut).model, []
    model.get_submodule(_BLOCK).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.tensor([read_json(cut / TEXT)["tokens"]]))
    return torch.cat(seen).flatten(0, 1)


def _values(entries: Sequence[Sequence[Any]]) -> torch.Tensor:
    """The server sends a value that is not finite as null."""
    return torch.tensor([torch.nan if entry[0] is None else entry[0] for entry in entries])


if __name__ == "__main__":
    sys.exit(main())
