"""Classifies a photograph with microsoft/resnet-50.

    python benchmarks/models.py resnet50        # exports the model, and prints its path
    python examples/classify.py MODEL.onnx PHOTO.jpg [TARGET]

It needs `pip install pillow huggingface_hub`, the second for the names of the classes. Exporting the
model also needs `pip install torch transformers`.
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import core_compiler as cc

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def prepared(photo):
    """The middle of the picture, as the model saw its training images."""
    upright = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    middle = ImageOps.fit(upright, (256, 256)).crop((16, 16, 240, 240))
    pixels = (np.asarray(middle, np.float32) / 255 - MEAN) / DEVIATION
    return pixels.transpose(2, 0, 1)[None]


def main(model, photo, target="llvm"):
    image = prepared(photo)
    (logits,) = cc.compile(model, target).run({"x": image})
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    labels = json.loads(config.read_bytes())["id2label"]
    odds = np.exp(logits[0] - logits.max())
    for index in np.argsort(-odds)[:3]:
        print(f"{odds[index] / odds.sum():6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (cc.Error, OSError) as error:
        sys.exit(f"error: {error}")
