"""The probes of `slime doctor` that need a GPU."""

from slime.commands import doctor


def test_a_gpu_computes_pins_and_pauses(capsys):
    assert doctor.main(["gpus", "engine", "locked-memory", "memory-saver"]) == 0
    text = capsys.readouterr().out
    for part in "with CUDA", "SGLang's server loads", "CUDA pinned", "and the resume brought the content back":
        assert part in text


def test_expandable_segments_break_the_memory_saver(capsys, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert doctor.main(["memory-saver"]) == 1
    assert "A run would stop at: memory-saver" in capsys.readouterr().out


def test_hidden_gpus_are_a_warning(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert doctor.main(["gpus"]) == 0
    assert "because CUDA_VISIBLE_DEVICES is ''" in capsys.readouterr().out
