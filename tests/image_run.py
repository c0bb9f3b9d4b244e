"""A colocated run with images, with what must hold for it on a CPU and on a GPU alike."""

import json
from concurrent.futures import ThreadPoolExecutor, wait

import torch
from PIL import Image, ImageOps

from slime.rollout.dumps import load_dump
from tests.hybrid_run import FLAGS, check_run
from tests.images import load_whole_model, logits_of, noise, processed
from tests.runs import DUMPS, train
from tests.training.ranks import on_trainers

GAP = "train/train_rollout_logprob_abs_diff"


def write_prompts(folder, unit):
    """Eight prompts, which each round takes, so that a cached image would be stale. `unit` is a token's side."""
    sizes = [[(16, 16)], [(16, 16)], [(20, 9)], [(7, 18)], [(8, 8), (12, 6)], [(10, 14)], [(6, 6)] * 3, []]
    with (folder / "prompts.jsonl").open("w") as file:
        for row, own in enumerate(sizes):
            names = [f"{row}-{number}.png" for number in range(len(own))]
            for number, (name, (width, height)) in enumerate(zip(names, own, strict=True)):
                coarse = noise(10 * row + number, width, height)
                coarse.resize((unit * width + 3, unit * height - 2), Image.Resampling.BILINEAR).save(folder / name)
            print(json.dumps({"prompt": f"Look: {'<image>' * len(own)} What is there?", "images": names}), file=file)
    return folder / "prompts.jsonl"


def train_with_images(folder, model, unit, flags, **variables):
    return train(
        folder / "run",
        f"""{FLAGS} {DUMPS} --hf-checkpoint {model} --prompt-data {write_prompts(folder, unit)} --apply-chat-template
        --multimodal-keys {{"image":"images"}} --rollout-batch-size 8 --max-tokens-per-gpu 4096 {flags}""",
        **variables,
    )


def engine_gaps(dump, model, device):
    """Return the first round's gap between the engine and transformers: for text, for images, and for two faults."""
    reference, samples = load_whole_model(model).requires_grad_(False).to(device), load_dump(dump)
    with_images = [sample for sample in samples if sample.multimodal_inputs and sample.index % 4 == 0]

    def gap(samples, change=lambda image: image):
        differences = []
        for sample in samples:
            response, images = sample.tokens[-sample.response_length :], (sample.multimodal_inputs or {}).get("images")
            inputs = processed(model, list(map(change, images or ())))
            logits = logits_of(reference, sample.tokens[:-1], inputs)[-len(response) :]
            expected = logits.log_softmax(-1)[range(len(response)), response].cpu()
            differences.append(expected - torch.tensor(sample.rollout_log_probs))
        return float(torch.cat(differences).abs().mean())

    gaps = {"text": gap([sample for sample in samples if not sample.multimodal_inputs]), "images": gap(with_images)}
    gaps["mirrored images"] = gap(with_images, ImageOps.mirror)
    rotary = reference.model.language_model.rotary_emb
    rotary.register_forward_pre_hook(lambda _, given: (given[0], given[1][:1].expand_as(given[1])))
    return gaps | {"one axis of positions": gap(with_images)}


def train_and_check(folder, unit, rounds, flags, device="cpu", **variables):
    """Train `folder / "model"`. The reference reads the first round while the others run."""
    model, dump, flags = folder / "model", folder / "run/0.pt", f"--num-rollout {rounds} {flags}"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(train_with_images, folder, model, unit, flags, **variables)
        while not dump.exists():
            if wait([running], timeout=1).done:
                running.result()
        gaps = on_trainers(1, engine_gaps, dump, model, device, device=device)
        print(f"the engine's gap to transformers: {gaps}", flush=True)
        run = running.result()
    check_run(run, rounds)
    assert gaps["images"] < min(2 * gaps["text"] + 1e-5, gaps["mirrored images"], gaps["one axis of positions"])
    assert run.series(GAP)[0] < 3 * gaps["text"] + 1e-5
    return run
