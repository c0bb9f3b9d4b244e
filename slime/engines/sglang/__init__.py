"""Runs a stock SGLang server."""
