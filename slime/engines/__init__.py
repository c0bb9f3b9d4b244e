"""The inference engines, SGLang and the embedded one, with their processes, their client and the router."""
