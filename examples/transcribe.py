"""Writes down speech with Whisper, thirty seconds at a time.

    optimum-cli export onnx -m openai/whisper-tiny FOLDER
    python examples/transcribe.py FOLDER SPEECH.wav [TARGET]

It needs `pip install transformers scipy soundfile`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import resample_poly
from transformers import WhisperProcessor

import core_compiler as cc

RATE = 16000


def heard(path):
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample_poly(samples.mean(1), RATE, rate)


class Whisper:
    """The first step projects the encoder's result for each layer. The later ones keep a cache."""

    def __init__(self, folder, target="llvm"):
        folder = Path(folder)
        model, self.config = (
            json.loads((folder / f"{x}config.json").read_bytes()) for x in ("", "generation_")
        )
        self.processor = WhisperProcessor.from_pretrained(folder)
        parts = [(n, part) for n in range(model["decoder_layers"]) for part in ("key", "value")]
        state = {f"past_key_values.{n}.decoder.{x}": f"present.{n}.decoder.{x}" for n, x in parts}
        sizes = {
            "batch_size": 1,
            "decoder_sequence_length": 1,
            "encoder_sequence_length": model["max_source_positions"],
        }
        self.encoder = cc.compile(folder / "encoder_model.onnx", target, shapes={"batch_size": 1})
        self.first = cc.compile(folder / "decoder_model.onnx", target, shapes=sizes)
        self.later = cc.compile(folder / "decoder_with_past_model.onnx", target, shapes=sizes, state=state)

    def features(self, samples):
        return self.processor(samples, sampling_rate=RATE, return_tensors="np").input_features

    def begin(self, features):
        """The logits after the first token, and a function that gives those after each next one."""
        (encoded,) = self.encoder.run({"input_features": features})
        start = np.int64([[self.config["decoder_start_token_id"]]])
        outputs = self.first.run({"input_ids": start, "encoder_hidden_states": encoded})
        named = zip(self.first.outputs, outputs, strict=True)
        audio = {x.name.replace("present", "past_key_values"): y for x, y in named if ".encoder." in x.name}
        session = self.later.session()

        def step(token):
            return session.run({"input_ids": np.int64([[token]]), **audio})[0].ravel()

        return step(start.item()), step

    def tokens(self, features):
        config, (logits, step) = self.config, self.begin(features)
        if languages := list(config.get("lang_to_id", {}).values()):
            step(max(languages, key=logits.item))
            step(config["task_to_id"]["transcribe"])
        logits = step(config["no_timestamps_token_id"])
        logits[config["begin_suppress_tokens"]] = -np.inf
        for _ in range(config["max_length"] - 4):
            logits[config["suppress_tokens"]] = -np.inf
            if (token := int(logits.argmax())) == config["eos_token_id"]:
                return
            yield token
            logits = step(token)


def main(folder, speech, target="llvm"):
    samples, model = heard(speech), Whisper(folder, target)
    for start in range(0, len(samples), 30 * RATE):
        tokens = model.tokens(model.features(samples[start : start + 30 * RATE]))
        print(model.processor.decode(list(tokens)).strip(), flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (cc.Error, OSError, soundfile.SoundFileError) as error:
        sys.exit(f"error: {error}")
