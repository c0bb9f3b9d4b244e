"""Plugins that end or stop a process of their own run. Rewards are those of `tests.plugins.even_tokens`."""

import asyncio
import contextlib
import os
import re
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from slime.rollout.groups import snapshot
from slime.rollout.sglang_rollout import generate
from slime.utils.http_utils import post
from tests.plugins import even_tokens

_scored = Counter()  # by round
_struck = set()


def send_signal(args, name, number=signal.SIGKILL):
    """A process is known by the log in this run's folder that it writes to, and the driver by its --run-dir."""
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            is_driver = name == "driver" and args.run_dir in process.cmdline()
            if is_driver or os.readlink(f"/proc/{process.pid}/fd/1") == f"{args.run_dir}/logs/{name}.log":
                process.send_signal(number)


def round_of(args, sample):
    return sample.group_index // args.rollout_batch_size


def once(key):
    is_new = key not in _struck
    _struck.add(key)
    return is_new


def _kills_in_its_second_round(name):
    async def reward(args, sample):
        _scored[round_of(args, sample)] += 1
        if len(_scored) > 1:
            send_signal(args, name)
            await asyncio.Event().wait()
        return await even_tokens(args, sample)

    return reward


kill_the_trainer, kill_the_driver = map(_kills_in_its_second_round, ["trainer-0", "driver"])


def _kills_an_engine(name, rollout_id):
    async def reward(args, sample):
        """Sends the signal when two groups' worth of that round is scored. Notes each sample that it scores."""
        _scored[round_of(args, sample)] += 1
        if _scored[rollout_id] > 2 * args.n_samples_per_prompt and once(name):
            send_signal(args, name)
        with Path(args.run_dir, "scored").open("a") as file:
            print(sample.index, file=file)
        return await even_tokens(args, sample)

    return reward


kill_engine_1_in_round_1 = _kills_an_engine("engine-1", 1)
kill_a_follower_in_round_1 = _kills_an_engine("engine-0-node-1", 1)
kill_engine_0_in_round_5 = _kills_an_engine("engine-0", 5)


async def generate_and_harm_the_engine(args, sample, sampling_params):
    """Generates as the library does. The engine hangs in round 1, and dies whenever it begins round 4."""
    if round_of(args, sample) == 1 and once("hang"):
        send_signal(args, "engine-0", signal.SIGSTOP)
    if round_of(args, sample) == 4:
        send_signal(args, "engine-0")
    sample.tokens = Tokenizer.from_file(f"{args.hf_checkpoint}/tokenizer.json").encode(sample.prompt).ids
    body = {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
    reply = await post(f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate", body)
    log_probs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    sample.append_response_tokens(tokens=tokens, log_probs=log_probs, meta_info=reply["meta_info"], text=reply["text"])
    return sample


async def kill_the_engine_in_round_1_and_go_on_in_round_3(args, sample, sampling_params):
    """Round 3 keeps the engine generating for ever."""
    if round_of(args, sample) == 1 and once("engine"):
        send_signal(args, "engine-0")
    while round_of(args, sample) == 3:
        await generate(args, snapshot(sample), sampling_params)
        Path(args.run_dir, "waiting").touch()
    return await generate(args, sample, sampling_params)


def kill_the_sleeping_engine_in_round_2(args, rollout_id, step_id, model, optimizer, schedule):
    if rollout_id == 2:
        send_signal(args, "engine-0")


def write_checkpoints_only_when_awaited(args):
    from slime.trainer.checkpoint import Checkpoints

    write, finish, awaited = Checkpoints._write, Checkpoints.finish, threading.Semaphore(0)

    def late_write(*arguments):
        assert awaited.acquire(timeout=500)
        write(*arguments)

    def allow_and_finish(checkpoints):
        if checkpoints._pending:
            awaited.release()
        finish(checkpoints)

    Checkpoints._write, Checkpoints.finish = late_write, allow_and_finish


def second_trainer_dies(args, rollout_id, step_id, model, optimizer, schedule):
    import torch.distributed as dist

    if rollout_id == 1 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


async def judge_is_away_in_round_3(args, sample):
    if round_of(args, sample) == 3 and once("judge"):
        raise ConnectionError("the judge is away")
    return await even_tokens(args, sample)


async def hold_the_gil_in_round_3(args, sample):
    if round_of(args, sample) == 3:
        re.fullmatch(r"(\w+\s?)+\.", "word" * 20 + "!")
    return await even_tokens(args, sample)


async def reward_that_fails_on_request(args, sample):
    """A request is a file in the run's folder."""

    def take(name):
        with contextlib.suppress(FileNotFoundError):
            return Path(args.run_dir, name).unlink() or True

    if take("reward holds the GIL"):
        re.fullmatch(r"(\w+\s?)+\.", "word" * 20 + "!")
    if take("reward fails once") or Path(args.run_dir, "reward fails").exists():
        raise ConnectionError("the judge is away")
    return await even_tokens(args, sample)


async def wait_in_round_3(args, sample):
    if round_of(args, sample) == 3:
        Path(args.run_dir, "waiting").touch()
        await asyncio.Event().wait()
    return await even_tokens(args, sample)


def wait_for_a_file_in_round_2(args, rollout_id, step_id, model, optimizer, schedule):
    if (rollout_id, step_id) == (2, 1):
        Path(args.run_dir, "waiting").touch()
        while not Path(args.run_dir, "go on").exists():
            time.sleep(0.1)


def last_rank_hangs_in_round_2(args, rollout_id, step_id, model, optimizer, schedule):
    import torch.distributed as dist

    if rollout_id == 2 and dist.get_rank() == dist.get_world_size() - 1:
        threading.Event().wait()


def fail_after_a_step_of_round_2(args, rollout_id, step_id, model, optimizer, schedule):
    if (rollout_id, step_id) == (2, 1):
        raise KeyError("planted")


async def nan_reward_in_round_2(args, sample):
    return float("nan") if round_of(args, sample) == 2 else await even_tokens(args, sample)


def nan_gradient_in_round_2(args, rollout_id, step_id, model, optimizer, schedule):
    """The loss stays finite."""

    def poison_the_backward_pass(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * float("nan"))

    if rollout_id == 2:
        model[0].module.decoder.register_forward_hook(poison_the_backward_pass)
