"""What the library relies on, in both engines: generation and control."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from transformers import AutoTokenizer

from slime.engines.access import LARGEST_BODY
from tests.engines.harness import PROMPT, expected_log_probs, info_of, is_greedy, log_prob_gap


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def test_greedy_reply(engine, reference, tokenizer):
    reply = engine.generate()
    assert is_greedy(reference, reply)
    assert log_prob_gap(reference, reply) < 1e-4
    assert reply["text"] == tokenizer.decode(reply["output_ids"], skip_special_tokens=True)
    meta = reply["meta_info"]
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (len(PROMPT), 12)
    assert meta["finish_reason"].items() >= {"type": "length", "length": 12}.items()
    assert meta["weight_version"] == info_of(engine.client.address)["weight_version"]


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_log_probs_follow_the_temperature(engine, reference, temperature):
    reply = engine.generate(temperature=temperature)
    assert log_prob_gap(reference, reply, temperature=temperature) < 1e-4
    assert log_prob_gap(reference, reply, temperature=0.85) > 1e-2


@pytest.mark.parametrize("start", [0, 70])
def test_a_teacher_scores_the_prompt(engine, reference, start):
    tokens, params = list(range(40, 140)), {"temperature": 0, "max_new_tokens": 0}
    engine.generate(tokens)  # a cached prompt is scored all the same
    reply = engine.call(
        "generate", input_ids=tokens, sampling_params=params, return_logprob=True, logprob_start_len=start
    )
    log_probs, ids, _ = zip(*reply.json()["meta_info"]["input_token_logprobs"], strict=True)
    rows = expected_log_probs(reference, tokens[: start + 1], tokens[start + 1 :])
    assert (list(ids), log_probs[0]) == (tokens[start:], None)
    assert log_probs[1:] == pytest.approx(
        [row[token].item() for row, token in zip(rows, ids[1:], strict=True)], abs=1e-4
    )


def test_top_k_limits_tokens_but_not_log_probs(engine, reference):
    reply = engine.generate(temperature=0.7, top_k=3, max_new_tokens=60)
    ranked = expected_log_probs(reference, PROMPT, reply["output_ids"]).argsort(-1, descending=True).tolist()
    assert {row.index(token) for row, token in zip(ranked, reply["output_ids"], strict=True)} == {0, 1, 2}
    assert log_prob_gap(reference, reply, temperature=0.7) < 1e-4


def test_top_p_limits_tokens(engine, reference):
    output = engine.generate(temperature=1, top_p=0.3, max_new_tokens=60)["output_ids"]
    rows = expected_log_probs(reference, PROMPT, output).exp()
    likelier_mass = [row[row > row[token]].sum() for row, token in zip(rows, output, strict=True)]
    assert 0.15 < max(likelier_mass) < 0.3001


def test_a_batch_of_unequal_and_repeated_prompts(engine, reference):
    prompts = [list(range(40 + length, 40 + 2 * length)) for length in (1, 2, 9, 70) for _ in range(4)]
    lengths = [1 + 5 * index % 23 for index in range(len(prompts))]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda p, n: engine.generate(p, temperature=1, max_new_tokens=n), prompts, lengths))
    assert [len(reply["output_ids"]) for reply in replies] == lengths
    assert max(log_prob_gap(reference, *pair) for pair in zip(replies, prompts, strict=True)) < 1e-4
    assert len({reply["output_ids"][0] for reply in replies[-4:]}) > 1


def test_a_request_joins_a_running_batch_and_shares_its_prompt(engine, reference):
    with engine.busy() as long:
        reply = engine.generate()
        assert not long.done()
    assert log_prob_gap(reference, reply) < 1e-4
    assert reply["meta_info"]["cached_tokens"] >= len(PROMPT) - 1


@pytest.mark.parametrize("no_stop_trim", [False, True])
def test_stop_token(engine, tokenizer, no_stop_trim):
    free = engine.generate(max_new_tokens=40)["output_ids"]
    stop = list(dict.fromkeys(free))[2]
    kept = free[: free.index(stop) + 1]
    reply = engine.generate(max_new_tokens=41, stop_token_ids=[stop], ignore_eos=False, no_stop_trim=no_stop_trim)
    assert reply["output_ids"] == kept
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert reply["text"] == tokenizer.decode(kept if no_stop_trim else kept[:-1])


@pytest.mark.parametrize("no_stop_trim", [False, True])
def test_stop_string_across_two_tokens(engine, tokenizer, no_stop_trim):
    free = engine.generate(max_new_tokens=60)["output_ids"]
    pairs = [tokenizer.decode(free[index : index + 2]) for index in range(1, 58)]
    stop = next(text for text in pairs if text.isascii())
    kept = next(free[:count] for count in range(60) if stop in tokenizer.decode(free[:count]))
    reply = engine.generate(max_new_tokens=60, stop=["never", stop], no_stop_trim=no_stop_trim)
    assert reply["output_ids"] == kept
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert reply["text"] == tokenizer.decode(kept).split(stop)[0] + stop * no_stop_trim


@pytest.mark.parametrize("skip", [False, True])
def test_end_token(engine, tiny_model, skip):
    end = json.loads((tiny_model / "config.json").read_text())["eos_token_id"]
    # At this temperature all 500 tokens are about equally likely.
    params = {"temperature": 100, "max_new_tokens": 100, "no_stop_trim": True, "skip_special_tokens": skip}
    replies = (reply for _ in range(20) for reply in engine.generate_all([PROMPT] * 8, ignore_eos=False, **params))
    reply = next(reply for reply in replies if reply["meta_info"]["finish_reason"]["type"] == "stop")
    assert reply["meta_info"]["finish_reason"]["matched"] == end
    assert reply["output_ids"].index(end) == len(reply["output_ids"]) - 1
    assert reply["text"].endswith("<|im_end|>") != skip


def test_text_in_place_of_ids(engine, tokenizer):
    reply = engine.call("generate", text="a b c", sampling_params={"temperature": 0, "max_new_tokens": 3}).json()
    assert reply["output_ids"] == engine.generate(tokenizer.encode("a b c"), max_new_tokens=3)["output_ids"]


@pytest.mark.parametrize(
    "body",
    [
        {"input_ids": [1] * 5000},
        {"input_ids": PROMPT, "sampling_params": {"temperature": -1}},
        {"input_ids": PROMPT, "sampling_params": {"top_p": 2}},
    ],
    ids=["too long", "temperature", "top_p"],
)
def test_bad_request(engine, body):
    reply = engine.call("generate", **body)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"]


def test_abort_returns_the_tokens_so_far(engine, reference):
    with engine.busy(rid="long") as long:
        engine.client.post("abort_request", rid="another")
        engine.generate(max_new_tokens=2)
        assert not long.done()
        engine.client.post("abort_request", rid="long")
        reply = long.result()
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert 0 < len(reply["output_ids"]) < 3000
    assert log_prob_gap(reference, reply) < 1e-3


def test_flush_is_refused_only_while_busy(engine):
    with engine.busy():
        assert engine.call("flush_cache", admin=True).status_code == 400
    engine.client.flush_cache()
    assert engine.generate()["meta_info"]["cached_tokens"] == 0


def test_pause_aborts_what_runs_and_holds_what_comes(engine):
    with engine.busy() as long, ThreadPoolExecutor(1) as pool:
        engine.client.post("pause_generation")
        try:
            assert long.result()["meta_info"]["finish_reason"]["type"] == "abort"
            held = pool.submit(engine.generate, max_new_tokens=1)
            with pytest.raises(TimeoutError):
                held.result(timeout=0.5)
            engine.client.flush_cache()
        finally:
            engine.client.post("continue_generation")
        assert held.result()["meta_info"]["finish_reason"]["type"] == "length"


@pytest.mark.parametrize(
    "route",
    [
        "release_memory_occupation",
        "resume_memory_occupation",
        "update_weights_from_tensor",
        "update_weight_version",
        "weights_checker",
        "pause_generation",
        "abort_request",
        "flush_cache",
        "begin_weight_update",
        "update_weights_from_disk",
        "load_lora_adapter_from_tensors",  # SGLang 0.5.17 leaves it open, and it unpickles
        "a_route_of_the_next_release",
    ],
)
def test_control_needs_the_admin_key(engine, route):
    assert engine.call(route).status_code == 401


@pytest.mark.parametrize(
    ("header", "value", "status"), [("Content-Length", LARGEST_BODY + 1, 413), ("Transfer-Encoding", "chunked", 411)]
)
def test_a_body_that_may_pass_the_limit_is_refused_before_it_is_sent(engine, header, value, status):
    with contextlib.closing(HTTPConnection(urlsplit(engine.process.address.url).netloc, timeout=10)) as connection:
        connection.putrequest("POST", "/generate")
        connection.putheader(header, value)
        connection.endheaders()
        assert connection.getresponse().status == status


def test_the_admin_key_is_not_shown(engine):
    address = engine.process.address
    assert address.admin_key not in json.dumps(info_of(address, "server_info")) + address.log_path.read_text()


def test_every_port_is_on_loopback(engine):
    server = psutil.Process(engine.process.pid)
    sockets = [each for process in [server, *server.children(recursive=True)] for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_information_routes(engine, tiny_model):
    assert info_of(engine.client.address)["model_path"] == str(tiny_model)
    assert info_of(engine.client.address, "server_info")["max_total_num_tokens"] == 8192
    for route in "health", "health_generate":
        assert engine.client._send("GET", route).status_code == 200
