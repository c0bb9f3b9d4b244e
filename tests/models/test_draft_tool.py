"""What `slime train-eagle3-draft` reads."""

import pytest
import torch

from slime.commands.train_eagle3_draft import main
from slime.core.errors import UsageError
from slime.data.tokenizer import load_tokenizer
from slime.models import load_spec
from slime.speculative.eagle3 import Eagle3Draft
from slime.speculative.warm_up import Passage, WarmUp


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Cannot read --text"),
        (b"", "too few tokens"),
        ("café au lait".encode("latin-1"), "is not UTF-8"),
        ("some words".encode("utf-16-le"), "holds NUL bytes"),
    ],
)
def test_a_text_that_cannot_be_used_is_named(content, cause, tiny_model, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        main(f"--hf-checkpoint {tiny_model} --save {tmp_path}/draft --text {tmp_path}/text".split())
    assert not (tmp_path / "draft").exists()


def test_a_reduced_vocabulary_has_the_texts_tokens_and_a_second_run_goes_on(tiny_model, tmp_path, capsys):
    (tmp_path / "text").write_text("\ufeff" + "zyx wvu\r\n" * 40)
    flags = f"--hf-checkpoint {tiny_model} --text {tmp_path}/text --steps 10 --max-length 64"
    main(f"{flags} --save {tmp_path}/first --draft-vocab-size 40".split())
    main(f"{flags} --save {tmp_path}/second --draft {tmp_path}/first".split())
    losses = [float(line.split()[4]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert losses[10] < 0.7 * losses[0]
    tokenizer = load_tokenizer(tiny_model)
    known = Eagle3Draft(tmp_path / "second", load_spec(tiny_model), torch.float32, 8).hot_token_id.tolist()
    assert {*tokenizer("zyx wvu\n" * 3)["input_ids"], tokenizer.eos_token_id} <= set(known)
    with pytest.raises(UsageError, match="holds files"):
        main(f"{flags} --save {tmp_path}/first".split())


def test_a_failed_write_is_named(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("some words")
    save = Eagle3Draft.save
    monkeypatch.setattr(Eagle3Draft, "save", lambda draft, _: save(draft, tmp_path / "text" / "draft"))
    with pytest.raises(UsageError, match="Cannot write"):
        main(f"--hf-checkpoint {tiny_model} --save {tmp_path}/draft --text {tmp_path}/text --steps 1".split())


def test_packed_passages_do_not_see_each_other(tiny_model, tiny_draft):
    warm_up = WarmUp(tiny_model, Eagle3Draft(tiny_draft, load_spec(tiny_model), torch.float32, 8), False, 0)
    first, second = Passage([5, 6, 7], [True] * 3), Passage([9, 300, 11, 12], [True] * 4)
    torch.testing.assert_close(warm_up._draft_batch([first, second]).hidden[3:], warm_up._draft_batch([second]).hidden)
