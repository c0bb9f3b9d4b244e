"""Against the real sglang-router."""

import asyncio
import http.client
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from urllib.parse import urlsplit

import psutil
import pytest
import requests

from slime.config import parse_config
from slime.core.errors import RunError, UsageError
from slime.engines.access import LARGEST_BODY
from slime.engines.router import Router
from slime.engines.router_bypass import FORWARDED_FIELDS, FORWARDED_SAMPLING_PARAMS
from slime.engines.router_options import check_router, check_router_is_installed
from slime.rollout.generation import generate as generate_sample
from slime.rollout.generation import get_model_url
from slime.utils.http_utils import post

pytest.importorskip("sglang_router")
TWO_ENGINES = "--rollout-batch-size 2 --rollout-num-gpus 2"


def configured(flags=""):
    return parse_config(f"{TWO_ENGINES} {flags}".split(), gpu_count=0)


def generate(runner):
    return runner.generate(0, lambda sample: None).samples


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    router = Router(configured(), "127.0.0.1", tmp_path_factory.mktemp("router"))
    yield router
    router.close()


@pytest.fixture
def behind(router, start):
    def behind(urls, flags=""):
        router.serve(urls)
        return start(urls, flags, router=router.url)

    return behind


def test_the_embedded_engine_samples_the_same_behind_it(behind, start, engine_url):
    for routed, direct in zip(generate(behind([engine_url])), generate(start([engine_url])), strict=True):
        assert routed.tokens == direct.tokens
        assert routed.rollout_log_probs == pytest.approx(direct.rollout_log_probs, abs=1e-5)


def test_a_request_behind_it_outlives_pauses(behind, start, engine_url):
    flags = "--rollout-batch-size 1 --rollout-max-response-len 100"
    runner = behind([engine_url], f"{flags} --max-staleness 1")
    with ThreadPoolExecutor(1) as pool:
        samples, seconds = pool.submit(generate, runner), 0.01
        while wait([samples], seconds := 1.5 * seconds).not_done:
            runner.pause()
            runner.resume(1)
    assert any(len(sample.weight_version_spans) > 1 for sample in samples.result())
    assert [item.tokens for item in samples.result()] == [item.tokens for item in generate(start([engine_url], flags))]


@pytest.mark.parametrize("flags", ["", "--custom-generate-function-path plugins.generate", "--max-staleness 0"])
def test_groups_stay_together_and_use_all_engines(flags, behind, serve, plugins):
    engines_of, all_came = defaultdict(Counter), asyncio.Event()

    def engine(name):
        async def note(body):
            engines_of[len(body["input_ids"])][name] += 1
            if sum(counts.total() for counts in engines_of.values()) == 15:
                all_came.set()
            await asyncio.wait_for(all_came.wait(), 60)

        return serve(note)

    async def by_plugin(args, sample, sampling_params):
        sample.tokens = list(sample.prompt.encode())
        await post(f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate", {"input_ids": sample.tokens})
        sample.append_response_tokens(tokens=[1], log_probs=[0.0])
        return sample

    plugins.generate = by_plugin
    generate(behind([engine("a"), engine("b")], f"--rollout-batch-size 5 {flags}"))
    assert [len(counts) for counts in engines_of.values()] == [1] * 5
    assert {name for counts in engines_of.values() for name in counts} == {"a", "b"}


def test_it_still_drops_the_request_for_routed_experts(router, serve):
    """Once this fails, routing replay can go through the router too."""
    bodies = []

    async def record(body):
        bodies.append(body)

    router.serve([serve(record)])
    requests.post(f"{router.url}/generate", json={"input_ids": [1], "return_routed_experts": True}, timeout=30)
    assert bodies[0]["input_ids"] == [1] and "return_routed_experts" not in bodies[0]


def test_it_forwards_each_field_that_is_left_to_it(router, serve):
    def example(names, value):
        return dict.fromkeys(names.split(), value)

    params = example("temperature top_p min_p frequency_penalty presence_penalty repetition_penalty", 0.7)
    params |= example("top_k max_new_tokens min_new_tokens n sampling_seed", 3) | {"stop_token_ids": [4]}
    params |= example("ignore_eos no_stop_trim skip_special_tokens", True) | example("stop json_schema regex ebnf", "a")
    body = example("text image_data video_data audio_data rid lora_path custom_logit_processor extra_key", "a")
    body |= example("return_logprob return_text_in_logprobs return_hidden_states", True) | {"stream": False}
    body |= example("logprob_start_len top_logprobs_num priority", 2) | example("input_ids token_ids_logprob", [5])
    body["sampling_params"], arrived = params, {}
    assert (body.keys(), params.keys()) == (FORWARDED_FIELDS, FORWARDED_SAMPLING_PARAMS)

    async def record(body):
        arrived.update(body)

    router.serve([serve(record)])
    for other in "text", "input_ids":
        sent = {name: value for name, value in body.items() if name != other}
        assert requests.post(f"{router.url}/generate", json=sent, timeout=30).ok
    assert {name: arrived.get(name) for name in body} == body


@pytest.mark.parametrize("flags", ["", "--max-staleness 0"])
@pytest.mark.parametrize("client", ["built in", "post"])
def test_a_field_that_it_would_drop_arrives_all_the_same(client, flags, behind, serve, plugins):
    unknown = {"logit_bias": {"7": 5.0}, "stop_regex": "a+", "custom_params": {"a": 1}, "structural_tag": "{}"}
    unknown["spaces_between_special_tokens"] = True
    arrived, engines_of = [], defaultdict(set)

    def engine(name):
        async def note(body):
            arrived.extend(item for item in body["sampling_params"].items() if item in unknown.items())
            engines_of[len(body["input_ids"])].add(name)

        return serve(note)

    async def with_one_more_field(args, sample, params):
        params |= [dict([item]) for item in unknown.items()][sample.group_index % 5]
        if client == "post":
            body = {"input_ids": list(sample.prompt.encode()), "sampling_params": params}
            await post(get_model_url(args, "default"), body)
            sample.tokens = [1]
            sample.append_response_tokens(tokens=[1], log_probs=[0.0])
            return sample
        return await generate_sample(args, sample, params)

    plugins.generate = with_one_more_field
    flags += " --rollout-batch-size 5 --custom-generate-function-path plugins.generate"
    generate(behind([engine("a"), engine("b")], flags))
    assert Counter(name for name, _ in arrived) == dict.fromkeys(unknown, 3)
    assert sorted(map(sorted, engines_of.values())) == [["a"]] * 3 + [["b"]] * 2


def test_a_router_of_another_job_is_refused(router, serve, tmp_path):
    router.serve([serve()])
    port = f"--sglang-router-port {router.url.rpartition(':')[2]}"
    with pytest.raises(UsageError, match="already in use"):
        Router(configured(port), "127.0.0.1", tmp_path)
    with pytest.raises(RunError, match="has other engines"):
        Router(configured(f"{port} --sglang-router-ip 127.0.0.1"), "127.0.0.1", tmp_path).serve([serve()])


def test_it_ends_a_request_at_its_deadline(serve, tmp_path):
    router = Router(
        configured("--sglang-router-request-timeout-secs 1 --router-disable-retries"), "127.0.0.1", tmp_path
    )
    try:
        router.serve([serve(lambda _: asyncio.sleep(60))])
        assert requests.post(f"{router.url}/generate", json={"input_ids": [1]}, timeout=30).status_code >= 500
    finally:
        router.close()


def test_it_refuses_what_is_too_large_for_an_engine(router):
    router.serve([])
    connection = http.client.HTTPConnection(urlsplit(router.url).netloc, timeout=10)
    connection.request("POST", "/generate", headers={"Content-Length": str(LARGEST_BODY + 1)})
    assert connection.getresponse().status == 413


def test_it_listens_on_loopback_and_dies_with_its_owner(tmp_path):
    code = f"""from pathlib import Path
from slime.engines.router import Router
from slime.config import parse_config
router = Router(parse_config({TWO_ENGINES.split()}, gpu_count=0), "127.0.0.1", Path({str(tmp_path)!r}))
router.serve([])
input("up\\n")"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"up\n"
        processes = psutil.Process(owner.pid).children(recursive=True)
        listening = [
            item.laddr.ip for child in processes for item in child.net_connections() if item.status == "LISTEN"
        ]
        owner.kill()
    assert listening == ["127.0.0.1"] * 2
    assert all(item.status() == psutil.STATUS_ZOMBIE for item in psutil.wait_procs(processes, 3)[1])


def test_only_a_run_that_needs_it_misses_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang_router", None)  # as Python marks a module that cannot be imported
    check_router_is_installed(configured("--rollout-num-gpus 1"))
    with pytest.raises(UsageError, match=r"2 engines need sglang-router.*pip install"):
        check_router_is_installed(configured())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--router-polcy random", "Did you mean --router-policy?"),
        ("--router-policy best", "invalid choice: 'best'"),
        ("--router-port 1", "use --sglang-router-port"),
        ("--router-policy random --sglang-router-ip 127.0.0.1 --sglang-router-port 1", "cannot change the router"),
        ("--router-policy random --use-rollout-routing-replay", "no router is used"),
    ],
)
def test_a_mistake_in_its_flags(flags, cause):
    check_router(configured("--router-policy random"))
    with pytest.raises(UsageError, match=cause):
        check_router(configured(flags))
