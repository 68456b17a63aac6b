"""A language model beside ONNX Runtime GenAI and llama.cpp, and Whisper beside ONNX Runtime.

    python benchmarks/decode.py [--genai FOLDER [--gguf FILE]] [--whisper FOLDER --speech FILE]

The folders are those that examples/generate.py and examples/transcribe.py take. It needs what they need, and
`pip install onnxruntime-genai`, with `llama-cpp-python` for the same model as a GGUF file. Every contender
chooses each token greedily, from Python.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import PARK, race

import core_compiler as cc

EXAMPLES = Path(__file__).parents[1] / "examples"
PROMPT, LONG, TOKENS, ROUNDS = 256, 2048, 64, 3
FIRST_TOKEN = """
import json, re, sys, time
start = time.perf_counter()
import numpy as np, core_compiler as cc
def memory(kind): return int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
path, state, saved, before = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3], memory("VmRSS")
module = cc.load(saved) if path == saved else cc.compile(path, state=state)
module.session().run({"input_ids": np.arange(8)[None], "attention_mask": np.ones((1, 8), np.int64)})
print(f"{time.perf_counter() - start:.2f} s, {memory('VmHWM') - before:.0f} MiB beyond Python and NumPy")
if path != saved: module.save(saved)
"""


def ours(model):
    """Like the others: it starts a text, and gives the function that reads tokens and chooses the next."""

    def start():
        read = model.reader()
        return lambda tokens: int(read(tokens)[-1].argmax())

    return start


def genai(folder):
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay(
        json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": cc.usable_cores()}}}})
    )
    model = og.Model(config)

    def start():
        options = og.GeneratorParams(model)
        options.set_search_options(
            max_length=LONG + 2 * TOKENS, min_length=LONG + 2 * TOKENS, do_sample=False
        )
        generator = og.Generator(model, options)

        def read(tokens):
            if len(tokens) > 1:
                generator.append_tokens(tokens)
                return int(generator.get_logits()[0, -1].argmax())
            generator.generate_next_token()  # the same token, which it has chosen itself
            return int(generator.get_next_tokens()[0])

        return read

    return start


def llama(path):
    import llama_cpp

    cores = cc.usable_cores()
    model = llama_cpp.Llama(
        str(path), n_ctx=LONG + 2 * TOKENS, n_threads=cores, n_threads_batch=cores, verbose=False
    )

    def read(tokens):
        model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, [model.n_vocab()]).argmax())

    return lambda: model.reset() or read


def rates(start, text):
    """Tokens a second: of a prompt, of decoding after it, and of decoding far into the text."""

    def decoding(token):
        token = read([read([token])])
        begun = time.perf_counter()
        for _ in range(TOKENS):
            token = read([token])
        return TOKENS / (time.perf_counter() - begun)

    time.sleep(PARK)
    read, begun = start(), time.perf_counter()
    token = read(text[:PROMPT])
    found = [PROMPT / (time.perf_counter() - begun), decoding(token)]
    read = start()
    tokens = [read(text[n : n + PROMPT]) for n in range(0, LONG, PROMPT)]
    return [*found, decoding(tokens[-1])]


def language(folder, gguf):
    model = runpy.run_path(EXAMPLES / "generate.py")["Model"](folder)
    contenders = {"ours": ours(model), "ONNX Runtime GenAI": genai(folder)} | (
        {"llama.cpp": llama(gguf)} if gguf else {}
    )
    counting = model.tokenizer.encode("One, two, three, four, five, six. " * (LONG // 10))[:LONG]
    assert {start()(counting[:PROMPT]) for start in contenders.values()} == {counting[PROMPT]}
    rates(contenders["ours"], counting)  # which compiles for the longer cache
    rounds = [{name: rates(start, counting) for name, start in contenders.items()} for _ in range(ROUNDS)]
    print(f"{'tokens a second':20}{f'prompt of {PROMPT}':>16}{'decoding':>16}{f'after {LONG}':>16}")
    for name in contenders:
        columns = zip(*(found[name] for found in rounds), strict=True)
        print(f"{name:20}" + "".join(f"{statistics.median(x):16.0f}" for x in columns), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        path, saved = folder / "model.onnx", Path(scratch, "module")
        for name, source in (("cold", path), ("from the cache", path), ("from a saved module", saved)):
            print(f"first token, {name}:", end=" ", flush=True)
            command = [sys.executable, "-c", FIRST_TOKEN, source, json.dumps(model.module.state), saved]
            subprocess.run(command, check=True, env=os.environ | {"CORE_CACHE_DIR": scratch})
    print(f"weights: {sum(x.stat().st_size for x in folder.glob('model.onnx*')) / 2**20:.0f} MiB")


def speech(folder, path):
    import onnxruntime

    example = runpy.run_path(EXAMPLES / "transcribe.py")

    class Peer(example["Whisper"]):
        def __init__(self, like):
            self.config, options = like.config, onnxruntime.SessionOptions()
            options.intra_op_num_threads = cc.usable_cores()
            options.add_session_config_entry("session.force_spinning_stop", "1")  # it has three pools
            names = ("encoder_model", "decoder_model", "decoder_with_past_model")
            self.parts = [onnxruntime.InferenceSession(folder / f"{name}.onnx", options) for name in names]

        def begin(self, features):
            (encoder, first, later), past = self.parts, {}

            def step(token, part=later, **inputs):
                logits, *present = part.run(None, {"input_ids": np.int64([[token]]), **past, **inputs})
                past.update(zip(names[part], present, strict=True))
                return logits.ravel()

            names = {
                p: [x.name.replace("present", "past_key_values") for x in p.get_outputs()[1:]]
                for p in self.parts
            }
            (encoded,) = encoder.run(None, {"input_features": features})
            return step(self.config["decoder_start_token_id"], first, encoder_hidden_states=encoded), step

    model = example["Whisper"](folder)
    features, models = model.features(example["heard"](path)), {"ours": model, "ONNX Runtime": Peer(model)}
    contenders = {name: lambda x=x: tuple(x.tokens(features)) for name, x in models.items()}
    (tokens,) = {run() for run in contenders.values()}
    for name, seconds in race(contenders, rounds=3).items():
        print(f"Whisper, {len(tokens)} tokens, {name}: {seconds * 1000:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for option in ("genai", "gguf", "whisper", "speech"):
        parser.add_argument(f"--{option}", type=Path)
    given = parser.parse_args()
    if not (given.genai or given.whisper) or bool(given.whisper) != bool(given.speech):
        parser.error("give --genai, or --whisper with --speech")
    if given.genai:
        language(given.genai, given.gguf)
    if given.whisper:
        speech(given.whisper, given.speech)
