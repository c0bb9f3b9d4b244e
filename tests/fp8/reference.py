"""Block-wise FP8 written plainly, one block at a time, and models whose sizes SGLang takes in FP8."""

import functools
import hashlib
import re
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from slime.checkpoint.hf_weights import weight_files
from slime.layers.weights import HfSlice
from slime.weight_sync.source import WeightSource

ROUND = "--rollout-batch-size 2 --n-samples-per-prompt 2 --colocate --actor-num-gpus-per-node 1"
# No shard of these begins or ends with a block, and the last block of each axis is a partial one.
RAGGED = {"hidden_size": 144, "intermediate_size": 336, "head_dim": 48, "num_hidden_layers": 2}
WHOLE_BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128, "num_hidden_layers": 2}
WITH_EXPERTS = WHOLE_BLOCKS | {"moe_intermediate_size": 256}
_WIDER = WHOLE_BLOCKS | {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.02}
GPU_SIZED = {"tiny": _WIDER, "tiny-moe": _WIDER | {"moe_intermediate_size": 256, "num_experts": 8}}


def is_projection(name, tensor):
    kept = re.search(r"embed_tokens|lm_head|gate\.weight|in_proj_(a|b|ba)\.|visual|eh_proj|input_proj|mtp\.fc", name)
    return tensor.dim() == 2 and not kept


def quantize(weight):
    values = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty(-(-weight.shape[0] // 128), -(-weight.shape[1] // 128))
    for row in range(scales.shape[0]):
        for column in range(scales.shape[1]):
            block = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
            scales[row, column] = weight[block].float().abs().max().clamp(min=1e-10) / 448
            values[block] = (weight[block].float() / scales[row, column]).to(values.dtype)
    return values, scales


def rounded(weight):
    values, scales = quantize(weight)
    return values.float() * torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]


def rounded_rows(inputs):
    runs = []
    for run in inputs.float().split(128, -1):
        scale = run.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        runs.append((run * (1 / scale)).to(torch.float8_e4m3fn).float() * scale)
    return torch.cat(runs, -1)


def quantized(tensors):
    found = dict(tensors)
    for name, tensor in tensors.items():
        if is_projection(name, tensor):
            found[name], found[f"{name}_scale_inv"] = quantize(tensor)
    return found


def emulate_in(model):
    """Round the weights and inputs of a model of transformers."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and is_projection(f"{name}.weight", module.weight):
            module.weight.data = rounded(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: rounded_rows(inputs[0]))
        elif name.endswith(".experts"):
            module.forward = functools.partial(rounded_experts, module)
    return model


def rounded_experts(module, hidden, chosen, weights):
    def expert(number, row):
        gate, up = (rounded_rows(row) @ rounded(half).T for half in module.gate_up_proj[number].chunk(2))
        return rounded_rows(torch.nn.functional.silu(gate) * up) @ rounded(module.down_proj[number]).T

    tokens = zip(hidden, chosen, weights, strict=True)
    return torch.stack([shares @ torch.stack([expert(each, row) for each in own]) for row, own, shares in tokens])


def fp8_source(weights, buffer_bytes=1 << 20):
    views = {HfSlice(name, tuple(own.shape), (0,) * own.dim(), tuple(own.shape)): own for name, own in weights.items()}
    return WeightSource([SimpleNamespace(views=views, group=None)], buffer_bytes, fp8=True)


def tensors_in(folder):
    return {name: tensor for path in weight_files(folder) for name, tensor in load_file(path).items()}


def digests(tensors):
    """As the embedded engine's /weights_checker."""
    return {name: hashlib.sha256(own.view(torch.uint8).numpy().data).hexdigest()[:16] for name, own in tensors.items()}
