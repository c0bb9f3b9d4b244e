"""Draws shapes, and writes prompts that ask for their colour. It can also make a tiny random model to ask."""

import argparse
import io
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw

COLOURS = {"red": (220, 30, 30), "green": (30, 180, 30), "blue": (30, 30, 220), "yellow": (230, 220, 30)}
QUESTION = "<image>What colour is it? One word."


def drawing(colour: str, side: int, generator: random.Random) -> bytes:
    width, height = (generator.choice([side, side * 3 // 2]) for _ in range(2))
    image = Image.new("RGB", (width, height), (generator.randint(100, 160),) * 3)
    radius = generator.randint(side // 3, side // 2)
    centre = generator.randint(radius, width - radius), generator.randint(radius, height - radius)
    corners, turn = generator.choice([4, 6, 24]), generator.randrange(90)
    ImageDraw.Draw(image).regular_polygon((*centre, radius), corners, turn, fill=COLOURS[colour])
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_prompts(path: Path, count: int, side: int, is_shuffled: bool = False) -> None:
    generator = random.Random(path.stem)
    labels = [list(COLOURS)[number % len(COLOURS)] for number in range(count)]
    images = [[drawing(label, side, generator)] for label in labels]
    if is_shuffled:
        generator.shuffle(images)
    pyarrow.parquet.write_table(pyarrow.table({"input": [QUESTION] * count, "images": images, "label": labels}), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", type=int, default=16, help="The least pixels on a side of an image.")
    parser.add_argument("--shuffle-images", action="store_true", help="Give each prompt the image of another.")
    parser.add_argument("--random-model", action="store_true", help="Also write FOLDER/model, unless it exists.")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, count in ("train", 1024), ("test", 128):
        write_prompts(args.folder / f"{name}.parquet", count, args.side, args.shuffle_images)
    if args.random_model and not (args.folder / "model/config.json").exists():
        from slime.checkpoint.random_checkpoint import make_random_checkpoint

        make_random_checkpoint("tiny-qwen3_vl", args.folder / "model", num_hidden_layers=2, vocab_size=289)


if __name__ == "__main__":
    main()
