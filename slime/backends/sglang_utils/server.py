"""SGLang's own server, with the workarounds applied in each of its processes."""

import os
import sys

from slime.backends.lifeline import ADMIN_KEY_VARIABLE, exit_with_parent
from slime.backends.sglang_utils import compat


def apply_workarounds() -> None:
    compat.hide_megatron()
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        compat.allow_running_on_cpu()
        compat.cut_on_cpu_as_on_gpu()
        compat.allow_experts_on_cpu()


def serve() -> None:
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args(sys.argv[1:])
    # The key comes by the environment, because every user of the machine can read a command line.
    compat.require_admin_key(os.environ[ADMIN_KEY_VARIABLE])
    run_server(arguments)


# SGLang spawns its scheduler and detokenizer, which run this file again under the second name.
if __name__ in ("__main__", "__mp_main__"):
    exit_with_parent()
    apply_workarounds()
if __name__ == "__main__":
    serve()
