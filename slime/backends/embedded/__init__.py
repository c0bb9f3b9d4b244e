"""An engine for machines without a GPU, behind SGLang's routes."""
