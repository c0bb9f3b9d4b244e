"""Images in prompt files: their forms, their lengths, and the errors that name a row."""

import base64
import functools
import http.server
import io
import json
import random
import threading

import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.config import parse_config
from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.core.image_tokens import PLACEHOLDER
from slime.data.dataset import Dataset
from slime.data.image_processor import ImageProcessor
from slime.data.prompts import PromptSet
from slime.data.tokenizer import load_tokenizer
from tests.images import noise, processed

PICTURE = noise(0, 43, 21)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


PNG = file_of(PICTURE)
BASE64 = base64.b64encode(PNG).decode()
URI = f"data:image/png;base64,{BASE64}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_random_checkpoint("tiny-qwen3_vl", folder := tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return load_tokenizer(model)


@pytest.fixture
def load(tokenizer, tmp_path):
    (tmp_path / "a picture.png").write_bytes(PNG)

    def load(*rows, name="rows.jsonl", **options):
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), tmp_path / name)
        elif rows:
            (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = {"multimodal_keys": {"image": "images"}, "apply_chat_template": True} | options
        return PromptSet(DataConfig(prompt_data=str(tmp_path / name), **options), tokenizer, 4000)

    return load


def asking(*parts):
    return {"input": [{"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}]}


def check_pixels(model, image, original):
    torch.testing.assert_close(ImageProcessor(model).pixel_values(image), processed(model, [original])["pixel_values"])


def test_each_form_gives_the_same_prompt_and_pixels(load, model, tmp_path):
    path = tmp_path / "a picture.png"
    cells = [path.name, [path.name], [str(path)], [path.as_uri()], [BASE64], [URI], [{"path": path.name}]]
    cells += [json.dumps([path.name]), [{"type": "image", "image": path.name}], [base64.encodebytes(PNG).decode()]]
    parts = [
        {"type": "image_url", "image_url": {"url": URI, "detail": "low"}},
        {"type": "input_image", "image_url": URI},
        {"type": "image", "image": path.name},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
    ]
    (tmp_path / "rows.csv").write_text(f"input,images\n<image>?,{path.name}\n")
    sets = [
        load(*({"input": "<image>?", "images": cell} for cell in cells), *map(asking, parts)),
        load(asking({"type": "image"}) | {"images": [path.name]}),
        load({"input": "<image>?", "images": [PNG]}, name="bytes.parquet"),
        load({"input": "<image>?", "images": [{"bytes": PNG, "path": "gone.png"}]}, name="hub.parquet"),
        load(asking(parts[0]), name="parts.parquet"),
        load(name="rows.csv"),
    ]
    rows = [row for prompts in sets for row in prompts.rows]
    assert len(rows) == 19
    for row in rows:
        assert row.prompt == f"<|im_start|>user\n{PLACEHOLDER}?<|im_end|>\n<|im_start|>assistant\n"
        check_pixels(model, *row.images.items, PICTURE)
    assert not [notice for prompts in sets for notice in prompts.notices]


@pytest.mark.parametrize("kind", ["exif", "L", "LA", "P", "transparent P", "RGBA", "CMYK", "1", "I;16", "GIF", "WEBP"])
def test_a_file_of_any_kind_gives_what_transformers_reads_of_it(kind, load, model, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    translucent = Image.merge("RGBA", [*PICTURE.split(), noise(1, *PICTURE.size).convert("L")])
    special = {
        "exif": lambda: file_of(PICTURE, "JPEG", exif=exif),
        "transparent P": lambda: file_of(PICTURE.convert("P"), transparency=3),
        "CMYK": lambda: file_of(PICTURE.convert("CMYK"), "JPEG"),
        "I;16": lambda: file_of(PICTURE.convert("L").convert("I;16")),
        "GIF": lambda: file_of(PICTURE, "GIF", save_all=True, append_images=[noise(2, *PICTURE.size)]),
        "WEBP": lambda: file_of(translucent, "WEBP"),
    }
    (path := tmp_path / "file").write_bytes(special[kind]() if kind in special else file_of(translucent.convert(kind)))
    [image] = load({"input": "<image>", "images": ["file"]}).rows[0].images.items
    assert image.size == ((24, 40) if kind == "exif" else (40, 24))
    check_pixels(model, image, load_image(str(path)))


def test_lengths_count_the_images_tokens_and_nothing_is_decoded_before_a_row_is_taken(load, tokenizer, tmp_path):
    (tmp_path / "cut.png").write_bytes(PNG[:200])
    rows = [{"input": "a long text " * 2}, {"input": "<image><image>", "images": ["a picture.png", "cut.png"]}]
    prompts = load(*rows, apply_chat_template=False)
    assert prompts.longest == 2 * (5 * 3 + 2)
    with pytest.raises(UsageError, match=r"line 2, image 2: the image 'cut.png' cannot be read: .*truncated"):
        prompts.rows[1]
    assert "line 2" in load(*rows, apply_chat_template=False, rollout_max_prompt_len=33).notices[0]
    assert load(*rows[1:], apply_chat_template=False, image_max_pixels=600).longest == 2 * (4 * 2 + 2)
    group = load({"input": "<image>", "images": [URI]}).rows[0].blank_group(0, range(3), {})
    assert len({id(sample.multimodal_inputs["images"][0]) for sample in group}) == 1
    [sample] = Dataset(
        f"{tmp_path}/rows.jsonl", tokenizer, None, 99, prompt_key="input", multimodal_keys={"image": "images"}
    )
    assert (sample.prompt, sample.multimodal_inputs["images"][0].size) == (PLACEHOLDER, (40, 24))


def test_no_engine_would_scale_a_fitted_image_again(model):
    generator, stock = random.Random(0), ImageProcessor(model)._processor
    for most in None, 256, 300, 5000:
        processor = ImageProcessor(model, most)
        for _ in range(500):
            width, height = processor.fitted_size([round(2 ** generator.uniform(3, 10.6)) for _ in range(2)])
            assert stock.get_number_of_image_patches(height, width, {}) == width * height // 16


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"input": "<image>", "images": ["absent.png"]}, "image 1: the image 'absent.png' is no file"),
        ({"input": "<image>", "images": ["images/0001"]}, "'images/0001' is no file"),
        ({"input": "<image>", "images": ["rows.jsonl"]}, "is damaged, or none of PNG"),
        ({"input": "<image>", "images": [None]}, "None is no path"),
        ({"input": "<image>", "images": [7]}, "7 is no path"),
        ({"input": "<image>", "images": ["data:image/png;base64,!!"]}, "is not base64"),
        (
            {"input": "<image>", "images": [base64.b64encode(file_of(noise(0, 50, 50))).decode()]},
            "than the 2,000 pixels",
        ),
        ({"input": "<image>", "images": [base64.b64encode(file_of(noise(0, 300, 1))).decode()]}, "over 200 times"),
        ({"input": "<image><image>", "images": [URI]}, "count of images, 1, is not that of <image> placeholders, 2"),
        ({"input": "No placeholder", "images": [URI]}, "count of images, 1, is not that of <image> placeholders, 0"),
        ({"input": "<image>", "image": [URI]}, "names 'images', and the row has only 'input', 'image'"),
        (asking({"type": "video", "video": "a.mp4"}), "has video"),
        (asking({"type": "input_audio", "input_audio": {"data": "AA"}}), "has audio"),
    ],
)
def test_a_bad_image_names_its_row(row, named, load):
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2.*{named}"):
        load({"input": "<image>", "images": [URI]}, row, image_pixel_limit=2000)


def test_a_url_is_fetched_only_with_the_flag(load, model, tmp_path):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        row = {"input": "<image>", "images": [f"{root}/a%20picture.png"]}
        with pytest.raises(UsageError, match=r"line 1.*--fetch-image-urls"):
            load(row)
        assert not asked
        check_pixels(model, *load(row, fetch_image_urls=True).rows[0].images.items, PICTURE)
        with pytest.raises(UsageError, match=r"line 1.*absent.png' cannot be fetched: the server answers 404"):
            load(row | {"images": [f"{root}/absent.png?token=secret"]}, fetch_image_urls=True)
        server.shutdown()


def test_flags_and_columns_without_an_effect_are_named(load):
    assert "No prompt has an image, in the column 'images'" in load({"input": "?", "pictures": [URI]}).notices[0]
    assert "<image>" in load({"input": "<image> is a tag of SVG"}, multimodal_keys={}).rows[0].prompt
    with pytest.raises(UsageError, match="outside the 256 to"):
        load({"input": "?"}, image_max_pixels=100)
    for flags, named in [
        ('--multimodal-keys {"video":"clips"}', "names video"),
        ('--multimodal-keys {"image":"a","audio":"b"}', "names audio"),
        ("--multimodal-keys {} --rollout-external-engine-addrs 127.0.0.1:1", "needs slime's own engines"),
        ("--fetch-image-urls", "needs --multimodal-keys"),
    ]:
        with pytest.raises(UsageError, match=named):
            parse_config(f"--rollout-batch-size 1 {flags}".split(), 0)
