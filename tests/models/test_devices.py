import logging

import pytest
import torch
import transformers as hf

from immo.models.devices import autocasts, choose_device, choose_dtype
from immo.utils.errors import UserError
from tests import tiny


@pytest.mark.parametrize(("major", "dtype"), [(7, torch.float32), (8, torch.bfloat16)])
def test_a_card_that_only_emulates_bfloat16_does_not_get_it(major, dtype, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or major >= 8
    )
    card, whole = torch.device("cuda"), tiny.member("llama", lora=None)
    assert choose_dtype(tiny.member("llama"), hf.LlamaConfig(), card) == dtype
    assert choose_dtype(whole, hf.LlamaConfig(), card) == torch.float32
    assert autocasts(whole, card) == (major >= 8)
    assert not autocasts(tiny.member("llama", lora=None, dtype="float32"), card)


@pytest.mark.parametrize(
    ("built_for", "cause"), [("13.0", "driver for CUDA 13.0"), (None, "build for the CPU")]
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(built_for, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for wanted in ("auto", "cuda:0"):
        with pytest.raises(UserError, match=f"{cause}.*nvidia-smi.*CUDA_VISIBLE_DEVICES="):
            choose_device(wanted)
    assert choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type != "cuda"


def test_bitsandbytes_does_not_ask_for_a_cpu_kernel():
    from bitsandbytes.backends.cpu import ops

    assert not ops.logger.isEnabledFor(logging.WARNING)
