"""Tiny vision-language models of the four families, with their processors' files, and pictures to show them."""

import json
import random
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from fastgrpo.backends.processor import FAMILIES as PROCESSORS
from tests.tiny import make_tokenizer, real_template

NAMES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3")
SIZE = 64  # for `model.image_size`: four tiles of this SmolVLM

_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
    "bos_token_id": None,
    "tie_word_embeddings": False,
}
_SIGLIP = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 8}
_QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_QWEN_PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8, "merge_size": 2}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 12, 12]}  # so low that each position counts
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]

FAMILIES = {
    "idefics3": {
        "config": {"vision_config": _SIGLIP, "scale_factor": 2, "pad_token_id": None},
        "text": {"model_type": "llama"},
        "tokens": {"image_token_id": "<image>"},
        "other_tokens": ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
        "template": "smolvlm",
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "processor_class": "Idefics3Processor",
            "max_image_size": {"longest_edge": 32},
            "size": {"longest_edge": 128},
        },
        "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    },
    "qwen2_5_vl": {
        "config": {"vision_config": _QWEN_TOWER | {"patch_size": 8, "window_size": 32, "fullatt_block_indexes": [1]}},
        "text": {"rope_parameters": _ROPE},
        "tokens": _QWEN_TOKENS,
        "template": "qwen2_5_vl",
        "preprocessor_config.json": _QWEN_PROCESSOR
        | {"processor_class": "Qwen2_5_VLProcessor", "min_pixels": 256, "max_pixels": 128 * 128},
    },
    "qwen3_vl": {
        "config": {
            "vision_config": _QWEN_TOWER
            | {"patch_size": 8, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        },
        "text": {"rope_parameters": _ROPE | {"mrope_section": [12, 10, 10], "mrope_interleaved": True}},
        "tokens": _QWEN_TOKENS,
        "template": "qwen3_vl",
        "preprocessor_config.json": _QWEN_PROCESSOR
        | {"processor_class": "Qwen3VLProcessor", "size": {"shortest_edge": 256, "longest_edge": 128 * 128}},
        "video_preprocessor_config.json": {
            "video_processor_type": "Qwen3VLVideoProcessor",
            "patch_size": 8,
            "size": {"shortest_edge": 256, "longest_edge": 128 * 128},
        },
    },
    "gemma3": {
        "config": {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4},
        "text": {"sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        "tokens": {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        "other_tokens": ["<start_of_turn>", "<end_of_turn>"],
        "template": "gemma3",
        "preprocessor_config.json": {
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
            "size": {"height": 32, "width": 32},
        },
        "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
    },
}


def make_vlm(folder, name, **text):
    folder, family = Path(folder), FAMILIES[name]
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([*family["tokens"].values(), *family.get("other_tokens", ())], special_tokens=True)
    tokenizer.chat_template = real_template(family["template"])
    if name == "gemma3":  # its real vocabulary has these, and vLLM looks them up
        tokenizer.add_tokens([AddedToken("\n" * count, normalized=False) for count in range(1, 5)])
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family["tokens"].items()}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    text = _TEXT | family["text"] | ends | {"vocab_size": len(tokenizer)} | text
    config = AutoConfig.for_model(name, text_config=text, tie_word_embeddings=False, **family["config"], **ids)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    if name == "gemma3":  # it starts as zeros, under which all pictures would look alike
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    if name == "qwen3_vl":  # or its random positions would drown the pixels
        model.model.visual.patch_embed.proj.weight.data *= 10
    torch.nn.init.normal_(model.lm_head.weight, std=text["initializer_range"])
    # Greedy answers are then text that tells its tokens apart, and that a user of transformers would get too.
    for token in range(len(tokenizer)):
        text = tokenizer.decode([token])
        if not (len(text) == 1 and text.isascii() and text.isalnum()):
            model.lm_head.weight.data[token] = 0
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if name == "gemma3":
        weights = load_file(folder / "model.safetensors")  # the released checkpoints name their tower so
        weights = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in weights.items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        named = {key.removesuffix("_index"): token for key, token in family["tokens"].items()}
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | named | {"extra_special_tokens": named}))
    for file in (key for key in family if key.endswith(".json")):
        (folder / file).write_text(json.dumps(family[file]))
    return folder


def noise(seed, size=(48, 32)):
    """Blocks of random colours, which no resizing averages away."""
    blocks = Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48))
    return blocks.resize(size, Image.Resampling.NEAREST)


def write_data(folder, rows=24):
    """Equal questions about different pictures: one to a row, but for some with two and some with none."""
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    lines = []
    for row in range(rows):
        files = [f"pictures/{row}-{number}.png" for number in range({3: 2, 5: 0}.get(row % 8, 1))]
        for file in files:
            noise(file, (48, 32) if row % 2 else (32, 64)).save(folder / file)
        question = "What is it?" if files else f"What is {row}?"
        lines.append(
            json.dumps({"question": question, "images": files, "answer": str(row % 3), "solution": str(row % 3)})
        )
    (folder / "data.jsonl").write_text("\n".join(lines) + "\n")
    return folder / "data.jsonl"


def plain_processor(folder, base=None):
    """transformers' processor as the folder configures it. AutoProcessor would need torchvision."""
    kind, family, image_class = PROCESSORS[AutoConfig.from_pretrained(base or folder).model_type]
    module = import_module(f"transformers.models.{family}.image_processing_pil_{family}")
    kind = getattr(transformers, kind)
    parts = [getattr(module, image_class).from_pretrained(folder), AutoTokenizer.from_pretrained(folder), None]
    with patch.object(kind, "check_argument_for_proper_class"):
        return kind.from_args_and_dict(parts[: len(kind.get_attributes())], kind.get_processor_dict(folder)[0])


def plain_inputs(processor, question, images, lead=""):
    """What a user of transformers would give the model."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
    messages = [{"role": "user", "content": [{"type": "text", "text": lead}, *parts] if lead else parts}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, **options)


def plain_logprobs(model, inputs, completion, barred, temperature=1.0):
    """The completion's log-probs from one whole forward pass, pixels and all."""
    tail = torch.tensor([completion])
    inputs = dict(inputs)
    for name, more in {"input_ids": tail, "attention_mask": tail * 0 + 1}.items():
        inputs[name] = torch.cat([inputs[name], more], 1)
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = torch.cat([inputs[name], tail * 0], 1)
    logits = model(**inputs).logits[0, -len(completion) - 1 : -1]
    logits = logits.index_fill(1, torch.tensor(barred), -torch.inf)
    return (logits / temperature).log_softmax(-1).gather(1, tail.T)[:, 0]


def plain_answer(model, processor, question, images, tokens, lead=""):
    inputs = plain_inputs(processor, question, images, lead)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    ids = output[0, inputs["input_ids"].shape[1] :].tolist()
    return processor.tokenizer.decode([token for token in ids if token != processor.tokenizer.eos_token_id])
