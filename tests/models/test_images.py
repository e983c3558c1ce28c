"""A request with an image, on a pack whose vision tower is trellises too."""

import base64
import io

import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoImageProcessor, PreTrainedTokenizerFast

from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.check import NEW_TOKENS
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.models import recipes, twins, writers

pytestmark = [pytest.mark.server, pytest.mark.thorough]

# The last four of the vocabulary, as `recipes.IMAGE_TOKENS` numbers them.
MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
WORDS = [f"w{number}" for number in range(recipes.VOCAB - len(MARKS))]
SIDE, PATCH, MERGE = 128, 16, 2


def write_processor(folder):
    vocabulary = {word: number for number, word in enumerate(WORDS + MARKS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w3"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(MARKS)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w1").save_pretrained(folder)
    settings = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": PATCH,
        "merge_size": MERGE,
        "temporal_patch_size": 2,
        "size": {"shortest_edge": 1024, "longest_edge": SIDE**2},
    }
    images = {"image_processor_type": "Qwen2VLImageProcessor"}
    write_json(folder / "preprocessor_config.json", settings | images)
    videos = {"video_processor_type": "Qwen3VLVideoProcessor"}
    write_json(folder / "video_preprocessor_config.json", settings | videos)


def picture(seed):
    rng = torch.Generator().manual_seed(seed)
    return Image.fromarray(torch.randint(256, (SIDE, SIDE, 3), generator=rng).byte().numpy())


@torch.no_grad()
def logprobs_given(image, tokens, model, folder):
    start, end, pad = range(len(WORDS), len(WORDS) + 3)
    prompt = [20, start, *[pad] * (SIDE // PATCH // MERGE) ** 2, end, 30, 40]
    pixels = AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
    ids = torch.tensor([prompt + tokens])
    assert pad not in tokens  # which would stand for another image
    kinds = (ids == pad).int()
    logits = model(input_ids=ids, mm_token_type_ids=kinds, **pixels).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


def test_the_answer_is_transformers_for_that_image_and_no_other(device, serve, probe, tmp_path):
    pack, twin, _ = writers.write_family("qwen3_vl_moe", "stock", tmp_path)
    write_processor(pack)
    arguments = "--skip-server-warmup", "--mm-attention-backend", "sdpa"
    server = serve(pack, device, *arguments, path=[probe], env={"LAGUNA_PROBE_CPU_OPERATORS": "1"})
    model, file = twins.load(twin), io.BytesIO()
    picture(0).save(file, "PNG")
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    body = {
        "text": "w20 <|vision_start|><|image_pad|><|vision_end|> w30 w40",
        "image_data": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        "sampling_params": sampling,
        "return_logprob": True,
    }
    server.wait_for()
    reply = server.post("/generate", body)
    assert reply.ok, reply.text
    logprobs, tokens, _ = zip(*reply.json()["meta_info"]["output_token_logprobs"], strict=True)
    right, wrong = (
        (logprobs_given(picture(seed), [*tokens], model, pack) - torch.tensor(logprobs))
        .abs()
        .median()
        for seed in (0, 1)
    )
    print(f"SERVED an image: {right:.4f}, and {wrong:.4f} against another")
    assert right < LOGPROB_LIMIT < wrong
