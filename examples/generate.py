"""Streams a language model's reply, taking the likeliest token each time.

    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct FOLDER
    python examples/generate.py FOLDER "Why is the sky blue?" [TARGET]

FOLDER may also be one that `python -m onnxruntime_genai.models.builder` wrote, as for 4-bit weights.
It needs `pip install transformers jinja2`.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
from transformers import AutoTokenizer, TextStreamer

import core_compiler as cc

LONGEST_REPLY = 500
STRETCH = 256
"""A prompt is fed in stretches, since the model gives logits for every token of each."""
LIMITS = {
    "batch_size": 1,
    "sequence_length": STRETCH,
    "past_sequence_length": 8192,
    "total_sequence_length": 8192,
}
"""Without them, it would compile again as the text grows."""


class Model:
    def __init__(self, folder, target="llvm"):
        folder, config = Path(folder), {}
        for name in ("config.json", "generation_config.json", "genai_config.json"):
            config |= json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}
        config |= config.get("model", {})
        path = folder / config.get("decoder", {}).get("filename", "model.onnx")
        inputs = onnx.load(path, load_external_data=False).graph.input
        self.names = [x.name for x in inputs]
        sizes = {axis.dim_param for x in inputs for axis in x.type.tensor_type.shape.dim}
        limits = {name: n for name, n in LIMITS.items() if name in sizes}
        state = {x: x.replace("past_key_values", "present") for x in self.names if "past_key_values" in x}
        self.module = cc.compile(path, target, state=state, limits=limits)
        self.ends = np.ravel(config.get("eos_token_id", []))
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def prompt(self, question):
        """The tokens of a chat, or of plain text for a model that has no template for one."""
        if not self.tokenizer.chat_template:
            return self.tokenizer.encode(question)
        chat = [{"role": "user", "content": question}]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    def reader(self):
        """A function that takes the next tokens of one text, and gives the logits after each."""
        session, length = self.module.session(), 0

        def read(tokens):
            nonlocal length
            length += len(tokens)
            inputs = {"input_ids": np.int64([tokens]), "attention_mask": np.ones((1, length), np.int64)}
            if "position_ids" in self.names:
                inputs["position_ids"] = np.arange(length - len(tokens), length)[None]
            return session.run(inputs)[0][0]

        return read

    def reply(self, prompt):
        read = self.reader()
        for start in range(0, len(prompt), STRETCH):
            logits = read(prompt[start : start + STRETCH])
        while (token := int(logits[-1].argmax())) not in self.ends:
            yield token
            logits = read([token])


def main(folder, question, target="llvm"):
    model = Model(folder, target)
    stream = TextStreamer(model.tokenizer, skip_special_tokens=True)
    for token in islice(model.reply(model.prompt(question)), LONGEST_REPLY):
        stream.put(np.array([token]))
    stream.end()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4) or not sys.argv[2]:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (cc.Error, OSError) as error:
        sys.exit(f"error: {error}")
