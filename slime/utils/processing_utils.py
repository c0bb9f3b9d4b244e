from slime.data.image_files import encode_image_for_rollout_engine
from slime.data.image_processor import build_processor_kwargs
from slime.data.tokenizer import load_processor, load_tokenizer
from slime.rollout.generation import add_image, engine_inputs

__all__ = [
    "add_image",
    "build_processor_kwargs",
    "encode_image_for_rollout_engine",
    "engine_inputs",
    "load_processor",
    "load_tokenizer",
]
