"""Trains a model, generating the next round meanwhile. The engines need GPUs of their own."""

from slime.commands import train


def main(argv: list[str]) -> int:
    return train.main(argv, is_async=True)
