"""SGLang's own server, with the workarounds applied in each of its processes."""

import os
import sys

from slime.engines.lifeline import ADMIN_KEY_VARIABLE, exit_with_parent
from slime.engines.sglang import compat
from slime.engines.sglang.gate import Gate


def apply_workarounds() -> None:
    compat.hide_megatron()
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        compat.allow_running_on_cpu()
        compat.cut_on_cpu_as_on_gpu()
        compat.allow_experts_on_cpu()


def serve() -> None:
    # The key comes by the environment, because every user of the machine can read a command line.
    # 1.0.1 reads its own variable, and closes the weight routes without it. 0.5.17 ignores it.
    key = os.environ["SGLANG_ADMIN_API_KEY"] = os.environ[ADMIN_KEY_VARIABLE]

    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args(sys.argv[1:])

    from sglang.srt.entrypoints.http_server import app

    app.add_middleware(Gate, admin_key=key)
    run_server(arguments)


# SGLang spawns its scheduler and detokenizer, which run this file again under the second name.
if __name__ in ("__main__", "__mp_main__"):
    exit_with_parent()
    apply_workarounds()
if __name__ == "__main__":
    serve()
