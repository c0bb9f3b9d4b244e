"""Writes a file in scripts/models/ for each preset of a real model, with the shape flags that its spec gives."""

from pathlib import Path

from slime.config.section import flag_name
from slime.config.sections import ModelConfig
from slime.models.presets import PRESETS
from slime.models.registry import spec_of

FOLDER = Path(__file__).parents[1] / "scripts" / "models"
_ALWAYS = ["--swiglu", "--disable-bias-linear", "--normalization RMSNorm", "--use-rotary-position-embeddings"]


def script(name: str) -> str:
    flags = spec_of(PRESETS[name], name).flags()
    del flags["max_position_embeddings"]  # releases of one model differ in it
    flags["group_query_attention"] = "num_query_groups" in flags
    if flags["rotary_scaling_factor"] == 1:
        del flags["rotary_scaling_factor"]
    if not flags["mtp_num_layers"]:
        del flags["mtp_num_layers"]
    if isinstance(pattern := flags["moe_layer_freq"], list):
        flags["moe_layer_freq"] = f'"[0]*{pattern.count(0)}+[1]*{pattern.count(1)}"'
    lines = []
    for option, field in ModelConfig.model_fields.items():
        value = flags.get(option, field.default)
        if value != field.default:
            words = [] if value is True else value if isinstance(value, list) else [str(value).removesuffix(".0")]
            lines.append(" ".join([flag_name(option), *words]))
    if flags.get("moe_router_enable_expert_bias"):  # which alone would turn the bias update on
        lines.append("--moe-router-bias-update-rate 0")
    return "".join(
        [
            f'# The shape of {name}. Source this file, and pass "${{MODEL_ARGS[@]}}".\n',
            "# Written by tools/write_model_scripts.py.\n",
            "MODEL_ARGS=(\n",
            *(f"    {line}\n" for line in [*lines, *_ALWAYS]),
            ")\n",
        ]
    )


if __name__ == "__main__":
    for name in PRESETS:
        if not name.startswith("tiny"):
            (FOLDER / f"{name}.sh").write_text(script(name))
