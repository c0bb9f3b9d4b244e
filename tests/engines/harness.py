"""Starts engines, asks them, and computes with transformers what they should answer."""

import contextlib
import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests
import torch

from slime.engines.client import EngineClient
from slime.engines.process import EngineProcess
from slime.layers.weights import HfSlice
from slime.models.registry import load_language_model
from slime.weight_sync.colocated import WeightSender
from slime.weight_sync.source import WeightSource

PROMPT = [5, 300, 17, 260, 411, 98, 333]
# More than one thread gains a tiny model nothing.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
needs_sglang = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="SGLang is not installed")


def info_of(address, route="model_info"):
    reply = EngineClient(address, timeout=120)._send("GET", route)
    assert reply.ok, reply.text
    return reply.json()


class Server:
    def __init__(self, process):
        self.process, self.client = process, EngineClient(process.wait_until_ready(300), timeout=120)

    def call(self, route, admin=False, **body):
        headers = {"Authorization": f"Bearer {self.process.address.admin_key}"} if admin else {}
        with requests.Session() as session:
            session.trust_env = False
            return session.post(f"{self.process.address.url}/{route}", json=body, headers=headers, timeout=120)

    def generate(self, prompt=PROMPT, rid=None, **params):
        params = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True} | params
        reply = self.call("generate", input_ids=prompt, sampling_params=params, return_logprob=True, rid=rid)
        assert reply.ok, reply.text
        return reply.json()

    def generate_all(self, prompts, **params):
        with ThreadPoolExecutor(min(len(prompts), 64)) as pool:
            return list(pool.map(lambda prompt: self.generate(prompt, **params), prompts))

    @contextlib.contextmanager
    def busy(self, rid=None):
        """Yields the future of a long request, once that is running."""
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self.generate, rid=rid, max_new_tokens=3000)
            try:
                wait_for(lambda: self.call("flush_cache", admin=True).status_code == 400)
                self.generate(max_new_tokens=2)  # it came later, so the long one has tokens by now
                yield future
            finally:
                self.client.post("abort_request", abort_all=True)

    def sync(self, weights, version, buffer_bytes=1 << 20):
        return sender_of(weights, buffer_bytes).send(self.client, version)

    def checksums(self):
        return self.client.post("weights_checker", action="checksum")["ranks"][0]["checksums"]


@contextlib.contextmanager
def started(spec, folder, environment=None):
    process = EngineProcess(spec, folder / "engine.log", environment=ONE_THREAD | (environment or {}))
    try:
        yield Server(process)
    finally:
        process.stop()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.01)


def load_model(folder, **options):
    return load_language_model(folder, dtype=torch.float32, **options).requires_grad_(False)


def perturbed(folder, seed):
    model, generator = load_model(folder), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def weights_of(model):
    return {name: weight.data for name, weight in model.named_parameters()}


def source_of(weights, buffer_bytes=1 << 20, shapes=None):
    """As one trainer with the whole model. `shapes` are those of the tensors whose views have another."""
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()} | (shapes or {})
    views = {HfSlice(name, shape, (0,) * len(shape), shape): weights[name] for name, shape in shapes.items()}
    return WeightSource([SimpleNamespace(views=views, group=None)], buffer_bytes)


def sender_of(weights, buffer_bytes=1 << 20, shapes=None):
    return WeightSender(source_of(weights, buffer_bytes, shapes))


def expected_log_probs(model, prompt, output, temperature=1.0):
    """[output token, vocabulary]."""
    logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def log_prob_gap(model, reply, prompt=PROMPT, temperature=1.0):
    output, reported = reply["output_ids"], reply["meta_info"]["output_token_logprobs"]
    assert [token for _, token, _ in reported] == output
    expected = expected_log_probs(model, prompt, output, temperature)[range(len(output)), output]
    return (torch.tensor([log_prob for log_prob, _, _ in reported]) - expected).abs().max().item()


def is_greedy(model, reply, prompt=PROMPT):
    return expected_log_probs(model, prompt, reply["output_ids"]).argmax(-1).tolist() == reply["output_ids"]
