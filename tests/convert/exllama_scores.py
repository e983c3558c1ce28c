"""`python -m tests.convert.exllama_scores PACK ROWS OUT`: exllamav3's log-probabilities of ROWS."""

import sys

import torch

if __name__ == "__main__":
    from exllamav3 import Config, Model

    pack, rows, out = sys.argv[1:]
    config = Config.from_directory(pack)
    model = Model.from_config(config)
    scores = []
    with torch.inference_mode():
        model.load(device="cuda:0")
        for row in torch.load(rows):
            logits = model.forward(row[None], {"attn_mode": "flash_attn_nc"})
            logprobs = logits[0, :-1, : config.vocab_size].float().log_softmax(-1).cpu()
            scores.append(logprobs.gather(1, row[1:, None])[:, 0])
    torch.save(torch.stack(scores), out)
