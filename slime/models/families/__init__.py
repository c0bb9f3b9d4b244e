"""One file for each model family, named after the `model_type` in its `config.json`."""
