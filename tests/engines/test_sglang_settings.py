"""Defaults of SGLang's that would end a run, and what the library sets instead."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import requests

from slime.engines.sglang.options import sglang_environment, sglang_options
from slime.engines.spec import EngineSpec, Speculation
from tests.engines.harness import info_of, needs_sglang, started

# What SGLang's own code makes of the settings of a GPU engine. Its memory saver is replaced by a recorder.
ASK_SGLANG = """
import json, sys, torch
from types import SimpleNamespace
from unittest import mock
from slime.engines.sglang.server import apply_workarounds
apply_workarounds()
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.entrypoints.http_server import HEALTH_CHECK_TIMEOUT
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Updater
from sglang.srt.utils import torch_memory_saver_adapter as adapter

found = {"health": HEALTH_CHECK_TIMEOUT}
found["draft"] = ModelConfig(sys.argv[1], context_length=4096, is_draft_model=True).context_len
if not hasattr(Updater, "_select_runners"):
    adapter._memory_saver = SimpleNamespace(cuda_graph=lambda **options: found.update(capture=options))
    adapter._TorchMemorySaverAdapterReal().cuda_graph(tag="cuda_graph")
    updater = mock.Mock(offload_tags={"kv_cache"}, scheduler=None)
    table = updater.tp_worker.model_runner.req_to_token_pool.req_to_token = torch.full((2, 2), 7)
    with mock.patch("torch.distributed.barrier"):
        Updater.resume_memory_occupation(updater, SimpleNamespace(tags=["kv_cache"]))
    found["table"] = table.tolist()
print(json.dumps(found))
"""


@needs_sglang
@pytest.mark.slow
def test_sglang_takes_a_short_draft_waits_for_a_probe_and_restores_its_graphs(tiny_model, tiny_draft, tmp_path):
    draft = shutil.copytree(tiny_draft, tmp_path / "draft")
    settings = json.loads((draft / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (draft / "config.json").write_text(json.dumps(settings))
    spec = EngineSpec("sglang", tiny_model, "cuda", speculation=Speculation(draft), patience_seconds=900)
    variables = os.environ | sglang_environment(spec, "127.0.0.1") | {"SGLANG_USE_CPU_ENGINE": "1"}
    done = subprocess.run([sys.executable, "-c", ASK_SGLANG, draft], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["draft"] == 4096 and found["health"] > 900
    if "table" in found:  # 1.0.1 does this itself
        assert found["capture"]["enable_cpu_backup"] and found["table"] == [[0, 0], [7, 7]]


def test_a_gpu_engine_is_told_its_context_and_deadlines(tiny_model):
    spec = EngineSpec("sglang", tiny_model, "cuda", context_length=50_000, patience_seconds=900)
    options, variables = sglang_options(spec), sglang_environment(spec, "127.0.0.1")
    assert options["context_length"] == ["50000"]
    assert int(options["watchdog_timeout"][0]) == int(variables["SGLANG_HEALTH_CHECK_TIMEOUT"]) > 900
    assert variables["NCCL_GRAPH_REGISTER"] == "0"


def test_health_generates_no_token(engine):
    """An engine that is paused would hold that token until it goes on."""
    engine.client.post("pause_generation", mode="abort")
    try:
        with requests.Session() as session:
            session.trust_env = False
            assert session.get(f"{engine.client.address.url}/health", timeout=30).ok
    finally:
        engine.client.post("continue_generation")


@needs_sglang
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_sglang_has_the_default_that_the_router_drops(engine):
    assert info_of(engine.client.address)["preferred_sampling_params"] == {"spaces_between_special_tokens": False}


@pytest.mark.slow
@needs_sglang
@pytest.mark.parametrize(("stock", "largest"), [("0", 4), ("1", 3)], ids=["ours", "stock"])
def test_the_last_place_of_a_batch_is_taken_after_a_chunked_prefill(stock, largest, tiny_model, tmp_path):
    options = {"chunked_prefill_size": ["16"], "decode_log_interval": ["1"]}
    spec = EngineSpec("sglang", tiny_model, "cpu", "float32", 0, 4096, 4, sglang_options=options)
    with started(spec, tmp_path, {"SLIME_STOCK_SGLANG": stock}) as server:
        prompts, params = [[token] * 10 for token in range(5, 9)], {"max_new_tokens": 8, "ignore_eos": True}
        server.client.post("generate", input_ids=prompts, sampling_params=params)
    batches = re.findall(r"Decode batch, #running-req: (\d+)", (tmp_path / "engine.log").read_text())
    assert max(map(int, batches)) == largest
