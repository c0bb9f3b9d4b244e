"""Trainer plugins that talk to SGLang by its stock routes: to check our sync, and to plant other frameworks' faults."""

import json
from pathlib import Path

import torch

from benchmarks.stock_sync import send_as_handles, send_in_fresh_buckets
from slime.weight_sync.colocated import WeightSender

FIRST_FAULTY_VERSION = 3  # the sync that ends round 1


def _after_each_sync(action):
    send = WeightSender.send

    def send_then_act(self, engine, version, rank=0):
        checksum = send(self, engine, version, rank)
        if engine and rank == 0:
            action(engine, version)
        return checksum

    WeightSender.send = send_then_act


def record_sglang_checksums(args):
    def record(engine, _version):
        checksums = engine.post("weights_checker", action="checksum")["ranks"][0]["checksums"]
        with Path(args.run_dir, "checksums.jsonl").open("a") as file:
            print(json.dumps(checksums), file=file)

    _after_each_sync(record)


def leak_by_handles_that_two_models_open(args):
    """The earlier syncs send the same handles to the target alone, which leaks nothing."""

    def send(engine, version):
        wide, narrow = args.ffn_hidden_size, args.hidden_size
        shapes = {"up": (wide, narrow), "gate": (wide, narrow), "down": (narrow, wide)}
        tensors = {
            f"model.layers.{layer}.mlp.{name}_proj.weight": _weight(shape)
            for layer in range(1, args.num_layers)  # the draft has one layer, so it opens these and skips them
            for name, shape in shapes.items()
        }
        send_as_handles(engine, tensors, skip_draft=version < FIRST_FAULTY_VERSION)
        tensors.clear()
        torch.cuda.ipc_collect()

    _after_each_sync(send)


def overwrite_the_draft(args):
    def send(engine, version):
        norm = [("model.norm.weight", 1 + _weight((args.hidden_size,)))]
        send_in_fresh_buckets(engine, norm, skip_draft=version < FIRST_FAULTY_VERSION)

    _after_each_sync(send)


def _weight(shape):
    return 0.02 * torch.randn(shape, dtype=torch.bfloat16, device="cuda")
