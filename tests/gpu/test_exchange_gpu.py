"""The sync's all-to-all exchange over NCCL, between the staging buffers of two ranks on one GPU."""

from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from slime.checkpoint.hf_weights import weight_files
from slime.core.collectives import from_all_ranks
from slime.trainer.process_group import open_store
from slime.weight_sync.broadcast import BroadcastGroup
from slime.weight_sync.files import FileWriter
from slime.weight_sync.source import WeightSource
from tests.training.harness import make_trainer, weights_of
from tests.training.ranks import TP2, on_trainers

DEVICE = "cuda:0"


def write_and_compare(source, folder, expected):
    FileWriter(source).write(folder)
    found = {name: tensor.float() for path in weight_files(folder) for name, tensor in load_file(path).items()}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    print(f"Rank {source.rank}, {folder.name}: {len(found)} tensors are equal.", flush=True)


def exchange_in_both_groups(model, folder, device):
    trainer, _ = make_trainer(model, TP2, device=device)
    source, expected = WeightSource(trainer.weight_shards(), 20_000), weights_of(trainer)
    buffer, store = source.staging.bytes, open_store("127.0.0.1", 1, timedelta(seconds=60))
    assert buffer.device == torch.device(device)
    write_and_compare(source, folder / "trainers' group", expected)
    group = BroadcastGroup(buffer, "127.0.0.1", from_all_ranks(store.port)[0], source.rank, 2, 60)
    with mock.patch.object(dist, "all_to_all_single", group.all_to_all):
        write_and_compare(source, folder / "broadcast group", expected)
    sent = torch.arange(256, device=device).to(torch.uint8)
    for nbytes in 0, 256:  # rank 1 stands for an engine's, which never sends, and in some rounds gets nothing
        if source.rank:
            group.receive({0: nbytes})
            assert torch.equal(buffer[:nbytes], sent[:nbytes])
        else:
            group.all_to_all(buffer[:0], sent[:nbytes], [0, 0], [0, nbytes])
    dist.all_reduce(torch.zeros(1))
    group.close()


def test_an_exchange_assembles_the_export(tiny_model, tmp_path):
    on_trainers(2, exchange_in_both_groups, tiny_model, tmp_path, DEVICE, device=DEVICE)
