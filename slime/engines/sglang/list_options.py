"""A program that prints the options of SGLang's server, one a line, as its own parser has them."""

import argparse

from slime.engines.sglang import compat


def main() -> None:
    compat.hide_megatron()
    compat.allow_running_on_cpu()  # on a GPU machine it only stands in for packages that are absent

    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(add_help=False)
    ServerArgs.add_cli_args(parser)
    print(*parser._option_string_actions, sep="\n")


if __name__ == "__main__":
    main()
