"""Converts a Hugging Face model to Megatron's torch_dist format. Needs no GPU, and little memory."""

from pathlib import Path

from slime.checkpoint.folder import discard_unfinished, latest_iteration
from slime.checkpoint.hf_weights import HuggingFaceWeights, as_stored
from slime.checkpoint.hub import model_folder
from slime.config.derive import validate_sections
from slime.config.flags import parse_flags
from slime.config.help import wants_help
from slime.config.section import flag_name
from slime.config.sections import ModelConfig
from slime.core.errors import UsageError
from slime.core.folder_claim import claimed
from slime.models.flags import checked_spec

_USAGE = "slime convert-hf-to-torch-dist --hf-checkpoint IN --save OUT [--fp32] [SHAPE FLAGS]"
_OPTIONS = {*ModelConfig.model_fields, "hf_checkpoint", "save", "fp32", "bf16"}
# These are about training, but files like those in scripts/models/ have them among the shape flags.
_OPTIONS |= {"moe_aux_loss_coeff", "moe_router_load_balancing_type", "moe_router_bias_update_rate"}


def main(argv: list[str]) -> int:
    if wants_help(argv):
        print(f"usage: {_USAGE}\n\n{__doc__}")
        return 0
    parsed = parse_flags(argv)
    foreign = [*(parsed.values.keys() - _OPTIONS), *(f"sglang_{name}" for name in parsed.sglang_options)]
    foreign += [f"router_{name}" for name in parsed.router_options]
    if foreign:
        raise UsageError(f"A conversion has no use for {', '.join(map(flag_name, sorted(foreign)))}. Usage: {_USAGE}")
    sections = validate_sections(parsed.values)
    flags = sections["checkpoint"]
    if not (flags.hf_checkpoint and flags.save):
        raise UsageError(f"Give both --hf-checkpoint and --save. Usage: {_USAGE}")
    if sections["training"].fp32 and sections["training"].bf16:
        raise UsageError("--fp32 and --bf16 exclude each other. Keep one.")
    root = Path(flags.save).expanduser()
    with claimed({"--save": flags.save}):
        _convert(flags.hf_checkpoint, sections["model"], "float32" if sections["training"].fp32 else "bfloat16", root)
    return 0


def _convert(name: str, shape_flags: ModelConfig, dtype: str, root: Path) -> None:
    if latest_iteration(root) is not None:
        raise UsageError(f"--save {root} already holds a checkpoint. Remove it, or name another folder.")
    folder = model_folder(name, "--hf-checkpoint")
    spec = as_stored(checked_spec(shape_flags, folder), folder)
    source = HuggingFaceWeights(folder, spec)

    from slime.checkpoint.weights import convert_hf_to_torch_dist

    try:
        convert_hf_to_torch_dist(source, spec, dtype, root)
    except OSError as error:
        raise UsageError(f"Cannot write {root}: {error}. Make room, or name another folder.") from None
    finally:
        discard_unfinished(root)
    print(f"Wrote {spec.parameter_count:,} parameters to {root}. Train from them with --ref-load {root}")
