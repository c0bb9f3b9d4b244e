"""Images for tests, and transformers' own way to give them to a model."""

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.models.hf_config import read_hf_config


def noise(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def load_whole_model(folder, **options):
    return AutoModelForImageTextToText.from_pretrained(folder, **{"dtype": torch.float32} | options)


def saved_by_transformers(family, folder, **overrides):
    make_random_checkpoint(f"tiny-{family}", folder, **{"num_hidden_layers": 4} | overrides)
    model = load_whole_model(folder)
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    model.save_pretrained(folder)
    return folder


def processed(folder, images):
    return (
        dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(images=images, return_tensors="pt")) if images else None
    )


def ids_of(folder, *pieces, expand=True):
    """Join lists of ids and images."""
    config, ids = read_hf_config(folder), []
    for piece in pieces:
        if isinstance(piece, list):
            ids += piece
        else:
            count = int(processed(folder, [piece])["image_grid_thw"].prod()) // 4 if expand else 1
            ids += [config["vision_start_token_id"], *[config["image_token_id"]] * count, config["vision_end_token_id"]]
    return ids


def logits_of(model, ids, inputs):
    ids = torch.tensor([ids], device=model.device)
    model.model.rope_deltas = None  # which it would keep from the last call
    inputs = inputs and {name: item.to(model.device) for name, item in inputs.items()}
    images = inputs and inputs | {"mm_token_type_ids": (ids == model.config.image_token_id).int()}
    return model(ids, **images or {}, use_cache=False).logits[0]
