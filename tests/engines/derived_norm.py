"""Plants a derived tensor in SGLang's Qwen3, which direct writes would leave stale."""

from tests.runs import environment

# The final norm computes with a copy of its weight, which it knows only by its first address, as a CUDA graph would.
DERIVED_NORM = """
import functools, os

def plant(last_workaround):
    last_workaround()
    from sglang.srt.models.qwen3 import Qwen3ForCausalLM

    def load_weights(self, weights, load=Qwen3ForCausalLM.load_weights):
        load(self, weights)
        norm = self.model.norm
        is_first, norm.derived = not hasattr(norm, "derived"), norm.weight.data.clone()
        if is_first:
            captured = norm.derived
            norm.register_forward_pre_hook(lambda *_: [norm.weight.data.copy_(captured), None][1])

    Qwen3ForCausalLM.load_weights = load_weights

if "SGLANG_USE_CPU_ENGINE" in os.environ:
    from slime.engines.sglang import compat
    compat.allow_experts_on_cpu = functools.partial(plant, compat.allow_experts_on_cpu)
"""


def sglang_with_derived_norm(folder):
    """The environment in which SGLang has that tensor, as `model.norm.derived`."""
    (folder / "sitecustomize.py").write_text(DERIVED_NORM)
    return {"PYTHONPATH": environment(PYTHONPATH=str(folder))["PYTHONPATH"]}
