"""Both converters, through their command lines."""

import json
import os
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from slime.checkpoint import torch_dist_reader
from slime.checkpoint import weights as checkpoint_io
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.torch_dist import TensorSlice, write_index, write_slices
from slime.checkpoint.torch_dist_index import Chunk, StoredTensor, TorchDistIndex
from slime.commands import convert_hf_to_torch_dist, convert_torch_dist_to_hf
from slime.core.errors import UsageError
from slime.models import model_families
from tests.engines.harness import load_model
from tests.mock_hub import mock_hub


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def to_torch_dist(model, root, *flags):
    convert_hf_to_torch_dist.main(["--hf-checkpoint", str(model), "--save", str(root), *flags])
    return root


def to_hf(root, output, origin, *flags):
    words = ["--input-dir", root, "--output-dir", output, "--origin-hf-dir", origin, *flags]
    convert_torch_dist_to_hf.main([str(word) for word in words])
    return output


@pytest.fixture(scope="module")
def converted(tiny_model, tmp_path_factory):
    return to_torch_dist(tiny_model, tmp_path_factory.mktemp("converted"))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", model_families())
def test_there_and_back_is_bit_exact(family, tied, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_io, "_SLICE_VALUES", 5 * 64)  # the embedding then ends in slices of only padding
    model = tmp_path / "model"
    make_random_checkpoint(f"tiny-{family}", model, tie_word_embeddings=tied, num_hidden_layers=2)
    output = to_hf(to_torch_dist(model, tmp_path / "dist"), tmp_path / "out", model)
    torch.testing.assert_close(tensors_in(output), tensors_in(model), atol=0, rtol=0)
    torch.testing.assert_close(load_model(output).state_dict(), load_model(model).state_dict(), atol=0, rtol=0)
    # An engine that boots from the one finds the same beside the weights of the other.
    for name in "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json":
        assert (output / name).read_bytes() == (model / name).read_bytes()


def test_the_config_follows_the_weights_and_the_tokenizer_comes_along(tiny_model, tmp_path):
    root = to_torch_dist(tiny_model, tmp_path / "dist", "--fp32")
    output = to_hf(root / "release", tmp_path / "out", tiny_model, "--vocab-size", 490)
    config, embedding = (
        json.loads((output / "config.json").read_text()),
        tensors_in(output)["model.embed_tokens.weight"],
    )
    assert (config["torch_dtype"], config["vocab_size"]) == ("float32", 490)
    torch.testing.assert_close(
        embedding, tensors_in(tiny_model)["model.embed_tokens.weight"][:490].float(), atol=0, rtol=0
    )
    assert AutoTokenizer.from_pretrained(output).chat_template


def test_a_tokenizers_own_files_come_along_from_the_hub(converted, tiny_model, tmp_path, monkeypatch):
    origin, own = shutil.copytree(tiny_model, tmp_path / "origin"), ["tokenization.py", "words.tiktoken"]
    for name in own:
        (origin / name).write_text("raise SystemExit")

    with mock_hub(origin, tmp_path / "cache", monkeypatch):
        output = to_hf(converted, tmp_path / "out", "owner/model")
    assert [(output / name).read_text() for name in own] == ["raise SystemExit"] * 2


def test_the_training_flags_of_a_model_script_are_accepted(tiny_model, tmp_path):
    flags = "--moe-aux-loss-coeff 0 --moe-router-load-balancing-type seq_aux_loss --moe-router-bias-update-rate 0"
    assert (to_torch_dist(tiny_model, tmp_path, *flags.split()) / "release").is_dir()


def test_two_dtypes_are_refused(tiny_model, tmp_path):
    with pytest.raises(UsageError, match="exclude each other"):
        to_torch_dist(tiny_model, tmp_path, "--fp32", "--bf16")


def test_force_replaces_a_model_and_nothing_else(converted, tiny_model, tmp_path):
    output = tmp_path / "out"
    (output / "notes").mkdir(parents=True)
    (output / "notes" / "config.json").write_text("mine")
    with pytest.raises(UsageError, match="Add --force"):
        to_hf(converted, output, tiny_model)
    for _ in "a folder of the user's", "an export":
        (output / "model.safetensors").write_text("transformers would prefer this to the shards")
        to_hf(converted, output, tiny_model, "--force")
        torch.testing.assert_close(tensors_in(output), tensors_in(tiny_model), atol=0, rtol=0)
        assert (output / "notes" / "config.json").read_text() == "mine"
    assert os.listdir(tmp_path) == ["out"]


def test_mistakes_are_named_before_anything_is_written(converted, tiny_model, presets, tmp_path):
    output = tmp_path / "out"
    for arguments, cause in [
        ((tiny_model, output, tiny_model), "holds no checkpoint"),
        ((converted, tiny_model, tiny_model, "--force"), "which is in use"),
        ((converted, converted, tiny_model, "--force"), "which is in use"),
        ((converted, tiny_model / "config.json" / "out", tiny_model), "not a folder that you can write to"),
        ((converted, output, tiny_model, "--vocab-size", 512), "has 500 tokens, not 512"),  # the rest is padding
        ((converted, output, tiny_model, "--vocab-size", 0), "leaves no token"),
        ((converted, output, presets["tiny-moe"]), "lacks the tensor output_layer.weight"),
    ]:
        with pytest.raises(UsageError, match=cause):
            to_hf(*arguments)
    assert not os.listdir(tmp_path)


def test_an_untied_head_is_not_dropped_in_silence(tiny_model, tmp_path):
    make_random_checkpoint("tiny", tmp_path / "untied", tie_word_embeddings=False)
    with pytest.raises(UsageError, match=r"holds output_layer\.weight, for which"):
        to_hf(to_torch_dist(tmp_path / "untied", tmp_path / "dist"), tmp_path / "out", tiny_model)


def test_a_damaged_chunk_is_named_and_leaves_no_export(converted, tiny_model, tmp_path):
    root = shutil.copytree(converted, tmp_path / "dist")
    path = root / "release" / "__0_0.distcp"
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    with pytest.raises(UsageError, match=f"Cannot read {path}"):
        to_hf(root, tmp_path / "out", tiny_model)
    assert os.listdir(tmp_path) == ["dist"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("corner", [(96, 0), (0, 3072), (7, 1001)])
def test_a_slice_reads_only_its_own_bytes(corner, transposed, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_dist_reader, "_LARGEST_READ", 300_000)
    whole = torch.randn(4096, 128).T if transposed else torch.randn(128, 4096)
    write_index(tmp_path, write_slices(tmp_path / "__0_0.distcp", [TensorSlice("w", (128, 4096), (0, 0), whole)]))
    index, part = TorchDistIndex(tmp_path), whole[corner[0] :, corner[1] :]
    found, before = torch.empty(part.shape), psutil.Process().io_counters().read_chars
    torch_dist_reader.read_slices(index, [TensorSlice("w", (128, 4096), corner, found)])
    assert transposed or psutil.Process().io_counters().read_chars - before < found.nbytes + whole.nbytes / 4
    assert torch.equal(found, part)


def test_a_hole_in_a_tensor_is_named(tmp_path):
    write_index(tmp_path, write_slices(tmp_path / "__0_0.distcp", [TensorSlice("w", (3, 4), (0, 0), torch.ones(2, 4))]))
    with pytest.raises(UsageError, match="only a part of w"):
        torch_dist_reader.read_slices(TorchDistIndex(tmp_path), [TensorSlice("w", (3, 4), (1, 0), torch.empty(2, 4))])


def test_a_search_does_not_visit_every_chunk():
    class Counted(int):
        comparisons = 0

        def __lt__(self, other):
            Counted.comparisons += 1
            return int(self) < other

    corners = [(Counted(layer), Counted(expert), 0) for layer in range(48) for expert in range(128)]
    stored = StoredTensor((48, 128, 8), "float32", [Chunk(corner, (1, 1, 8), "", 0, 0) for corner in corners])
    assert [chunk.offset for chunk in stored.overlapping((5, 9, 2), (1, 2, 3))] == [(5, 9, 0), (5, 10, 0)]
    assert 0 < Counted.comparisons <= 48 + 128
