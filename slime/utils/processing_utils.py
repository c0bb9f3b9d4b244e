from slime.data.tokenizer import load_processor, load_tokenizer

__all__ = ["load_processor", "load_tokenizer"]
