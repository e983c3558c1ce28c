"""The pack on exllamav3's own generator."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from exllamav3 import Cache, Config, Generator, Job, Model, Tokenizer
from exllamav3.constants import PAGE_SIZE
from exllamav3.generator.sampler import GreedySampler

from benchmarks.serve.timing import Prompts
from benchmarks.serve.turn import Turn


class ExllamaServer:
    @torch.inference_mode()
    def __init__(self, turn: Turn) -> None:
        workload, config = turn.workload, Config.from_directory(str(turn.model))
        model, tokenizer = Model.from_config(config), Tokenizer.from_config(config)
        most, pages = max(workload.requests), -(-workload.cache_tokens // PAGE_SIZE)
        cache = Cache(model, max_num_tokens=pages * PAGE_SIZE, max_batch_size=most)
        turn.wait()

        free_before = torch.cuda.mem_get_info()[0]
        model.load(device="cuda:0")  # and the cache with it
        torch.cuda.empty_cache()
        caches = (*cache.layers.values(), *cache.recurrent_layers.values())
        cache_bytes = sum(int(layer.storage_size()) for layer in caches)
        self.weight_bytes = free_before - torch.cuda.mem_get_info()[0] - cache_bytes
        self._generator = Generator(
            model, cache, tokenizer, max_batch_size=most, max_chunk_size=workload.long_prompt_tokens
        )

    @torch.inference_mode()
    def generate(self, prompts: Prompts, new_tokens: int) -> Iterator[tuple[int, int]]:
        for index, prompt in enumerate(prompts):
            ids = torch.tensor([prompt])
            job = Job(ids, max_new_tokens=new_tokens, sampler=GreedySampler(), identifier=index)
            self._generator.enqueue(job)
        while self._generator.num_remaining_jobs():
            for result in self._generator.iterate():
                if result["stage"] == "error":
                    raise result["error"]
                if result["stage"] == "streaming":
                    yield result["identifier"], result["job"].new_tokens

    def look_inside(self) -> None:
        """It does not report its routes, which are those of the other servers of this pack."""
