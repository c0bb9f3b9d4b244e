"""SGLang's own server, with the workarounds applied in each of its processes."""

import os
import sys
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse

from slime.engines.access import rejection
from slime.engines.lifeline import ADMIN_KEY_VARIABLE, exit_with_parent
from slime.engines.sglang import compat, fp8_compat
from slime.engines.sglang.options import IMAGES_VARIABLE, SYNCED_FP8_VARIABLE
from slime.engines.sglang.speedups import apply_speedups


class AccessMiddleware:
    """Applies slime's access control. SGLang 0.5.17 shows its own key in /server_info, and leaves a route open."""

    def __init__(self, app: Any, admin_key: str) -> None:
        self._app, self._admin_key = app, admin_key

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        found = scope["type"] != "lifespan" and rejection(scope["path"], Headers(scope=scope), self._admin_key)
        app = JSONResponse({"error": {"message": found[1]}}, found[0]) if found else self._app
        await app(scope, receive, send)


def apply_workarounds() -> None:
    has_dp_attention = "--enable-dp-attention" in sys.argv
    compat.hide_megatron()
    if on_cpu := os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        compat.allow_running_on_cpu()
        compat.shard_on_cpu_as_on_gpu()
        compat.allow_experts_on_cpu()
        compat.allow_expert_parallelism_on_cpu()
        compat.allow_mla_on_cpu()
        fp8_compat.allow_fp8_on_cpu()
        if has_dp_attention:
            compat.allow_dp_attention_on_cpu()
    apply_speedups(on_gpu=not on_cpu)
    if os.environ.get(SYNCED_FP8_VARIABLE):
        fp8_compat.quantize_only_what_is_synced()
    compat.synchronize_before_releases()
    compat.restore_graph_state_on_resume()
    compat.wait_for_all_ranks_at_a_switch()
    if has_dp_attention:
        compat.report_any_refused_flush()
    compat.register_configs()
    compat.read_rope_in_either_form()
    compat.number_routers()
    if os.environ.get(IMAGES_VARIABLE):
        compat.flush_image_embeddings()
        compat.rotate_qwen3_5_by_three_axes()


def serve() -> None:
    # The key comes by the environment, because every user of the machine can read a command line.
    # 1.0.1 reads its own variable, and closes the weight routes without it. 0.5.17 ignores it.
    key = os.environ["SGLANG_ADMIN_API_KEY"] = os.environ[ADMIN_KEY_VARIABLE]

    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args(sys.argv[1:])

    from sglang.srt.entrypoints.http_server import app

    app.add_middleware(AccessMiddleware, admin_key=key)
    run_server(arguments)


# SGLang spawns its scheduler and detokenizer, which run this file again under the second name.
if __name__ in ("__main__", "__mp_main__"):
    exit_with_parent()
    apply_workarounds()
if __name__ == "__main__":
    serve()
