"""The examples, on models as Optimum writes them. Run by `make test-language`."""

import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).parents[2]
CHAT, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
SPEECH = "A compiler turns a model into fast code for the machine that you have."
OPTIMUM = ["optimum.commands.optimum_cli", "export", "onnx", "-m"]
generate, transcribe = (
    runpy.run_path(ROOT / "examples" / f"{name}.py") for name in ("generate", "transcribe")
)


@pytest.fixture
def made(pytestconfig):
    """Gives a path that a module, run with arguments that end in it, writes once."""

    def make(name, *command):
        if not (path := pytestconfig.cache.mkdir("language") / name).exists():
            subprocess.run([sys.executable, "-m", *command, path], check=True, input=SPEECH, text=True)
        return path

    return make


def test_greedy_tokens_are_pytorchs(made):
    model = generate["Model"](made("float32", *OPTIMUM, CHAT))
    prompt = model.prompt("Sum this up: " + SPEECH * 32)  # in several stretches
    peer = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    right = peer.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40)[0, len(prompt) :]
    assert list(islice(model.reply(prompt), 40)) == [x for x in right.tolist() if x not in model.ends]


def test_a_transcript_is_pytorchs(made):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (voice, voice + ".json"))
    speech = made("speech.wav", "piper", "-m", path, "-c", config, "-f")
    model = transcribe["Whisper"](made("whisper", *OPTIMUM, WHISPER))
    features = model.features(transcribe["heard"](speech))
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    right = [x for x in peer.generate(torch.tensor(features))[0].tolist() if x < model.config["eos_token_id"]]
    assert list(model.tokens(features)) == right and "machine" in model.processor.decode(right)
