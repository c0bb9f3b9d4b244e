"""Drafts that guess well, and a plain implementation of Eagle3 to check the engine's against."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests.runs import environment

# A draft's attention and one warm-up need compiled kernels. Without those two, all but generation runs on a CPU.
NO_KERNELS = """
import pathlib
from slime.engines.sglang import compat

def without_kernels(last_workaround=compat.allow_experts_on_cpu):
    last_workaround()
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.speculative.draft_utils import DraftBackendFactory
    MHATokenToKVPool._init_kv_copy_and_warmup = DraftBackendFactory._create_backend = lambda *_, **__: None
    from sglang.srt.models.qwen3 import Qwen3ForCausalLM
    from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM
    for family in Qwen3ForCausalLM, Qwen3MoeForCausalLM:
        def record(self, *arguments, choose=family.set_eagle3_layers_to_capture):
            choose(self, *arguments)
            pathlib.Path(__file__).with_name("aux_layers").write_text(str(self.model.layers_to_capture))
        family.set_eagle3_layers_to_capture = record

compat.allow_experts_on_cpu = without_kernels
"""


def sglang_without_kernels(folder):
    """The environment in which SGLang loads a draft on a CPU. It lists the captured layers in folder/aux_layers."""
    (folder / "sitecustomize.py").write_text(NO_KERNELS)
    return {"PYTHONPATH": environment(PYTHONPATH=str(folder))["PYTHONPATH"]}


def make_echo_pair(model, draft):
    """Writes a tiny model that mostly repeats its last token, and a draft that guesses so, on any prompt."""
    make_random_checkpoint("tiny", model, eagle3_draft=draft)
    target = {}
    for path in model.glob("*.safetensors"):
        shard = {name: weight * _echo_scale(name) for name, weight in load_file(path).items()}
        save_file(shard, path, {"format": "pt"})
        target |= shard
    embedding, own = target["model.embed_tokens.weight"], load_file(draft / "model.safetensors")
    vocabulary, hidden = embedding.shape
    hot = torch.arange(vocabulary).roll(1)  # all tokens, in an order that needs the map
    own = {name: weight * (1 if "norm" in name else 0) for name, weight in own.items() if name != "t2d"} | {
        "fc.weight": torch.eye(hidden, 3 * hidden, dtype=embedding.dtype),
        "lm_head.weight": embedding[hot],
        "d2t": hot - torch.arange(vocabulary),
    }
    save_file(own, draft / "model.safetensors")
    config = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(config | {"draft_vocab_size": vocabulary}))


def _echo_scale(name):
    return 1.5 if "embed_tokens" in name else 0.01 if "o_proj" in name or "down_proj" in name else 1


class PlainDraft(nn.Module):
    """Made of transformers' Llama parts, with no cache. Its state dict is the stored format."""

    def __init__(self, folder, target):
        super().__init__()
        config = LlamaConfig.from_pretrained(folder, attn_implementation="sdpa")
        hidden, layer = config.hidden_size, llama.LlamaDecoderLayer(config, 0)
        for name in "q_proj", "k_proj", "v_proj":
            setattr(layer.self_attn, name, nn.Linear(2 * hidden, getattr(layer.self_attn, name).out_features, False))
        layer.hidden_norm, self.norm = (llama.LlamaRMSNorm(hidden, config.rms_norm_eps) for _ in range(2))
        self.midlayer, self.rotary = layer, llama.LlamaRotaryEmbedding(config)
        self.fc, self.lm_head = nn.Linear(3 * hidden, hidden, False), nn.Linear(hidden, config.draft_vocab_size, False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int64))
        self.embed, self.run_target = target.model.embed_tokens.forward, target.model.forward

    def features(self, tokens):
        """For each token but the first, those of the token before it."""
        inputs = self.run_target(tokens[:, :-1], output_hidden_states=True).hidden_states
        layers = len(inputs) - 1
        return torch.cat([inputs[2], inputs[layers // 2], inputs[layers - 3]], -1)

    def forward(self, tokens, states):
        layer = self.midlayer
        both = torch.cat([layer.input_layernorm(self.embed(tokens)), layer.hidden_norm(states)], -1)
        states = states + layer.self_attn(both, self.rotary(both, torch.arange(tokens.shape[1])[None]), None)[0]
        return states + layer.mlp(layer.post_attention_layernorm(states))

    def memorise(self, sequences, steps):
        """Learns these token sequences, from the target's features and from its own states."""
        seen, size = sequences.unique(), len(self.d2t)
        hot = torch.cat([seen, torch.tensor([token for token in range(2 * size) if token not in seen])])[:size]
        self.d2t.copy_(hot - torch.arange(size))
        features, labels = self.features(sequences)[:, :-1], torch.searchsorted(seen, sequences[:, 2:].contiguous())
        optimizer = torch.optim.Adam(self.parameters(), 3e-3)
        for _ in range(steps):
            first = self(sequences[:, 1:-1], self.fc(features))
            second = self(sequences[:, 2:-1], first[:, :-1])
            logits = self.lm_head(self.norm(torch.cat([first, second], 1)))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.mT, torch.cat([labels, labels[:, 1:]], 1)).backward()
            optimizer.step()

    @torch.no_grad()
    def accepted_counts(self, prompt, output, depth):
        """How many guesses are right in each verification, if the target goes on with `output`."""
        whole, known, counts = prompt + output, len(prompt) + 1, []
        first_states = self.fc(self.features(torch.tensor([whole])))
        while known < len(whole):
            tokens, states, count = whole[1:known], first_states[:, : known - 1], 0
            while count < depth and known + count < len(whole):
                state = self(torch.tensor([tokens]), states)[:, -1:]
                guess = int(self.lm_head(self.norm(state)).argmax())
                if guess + self.d2t[guess] != whole[known + count]:
                    break
                tokens, states, count = [*tokens, whole[known + count]], torch.cat([states, state], 1), count + 1
            counts.append(count)
            known += count + 1
        return counts
