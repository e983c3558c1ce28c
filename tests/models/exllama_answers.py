"""Records exllamav3's log-probabilities: `python -m tests.models.exllama_answers PACK FILE`.

It needs a process of its own, since importing exllamav3 builds its extension.
"""

import sys

import torch
from exllamav3 import Config, Model
from safetensors.torch import save_file

ROWS, TOKENS = 4, 48


@torch.inference_mode()
def record(pack, file):
    config = Config.from_directory(pack)
    model = Model.from_config(config)
    model.load(device="cuda:0")
    rows = torch.randint(10, 250, (ROWS, TOKENS), generator=torch.Generator().manual_seed(0))
    logits = torch.cat([model.forward(row[None], {"attn_mode": "flash_attn_nc"}) for row in rows])
    logprobs = logits[..., : config.vocab_size].float().log_softmax(-1)
    save_file({"input_ids": rows, "logprobs": logprobs.cpu().contiguous()}, file)


if __name__ == "__main__":
    record(*sys.argv[1:])
