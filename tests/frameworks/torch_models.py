"""Whole architectures and PyTorch's operator suite, against eager mode. `make test-torch-slow` runs them."""

import pytest
import torch
import transformers as hub
from frameworks import op_db
from frameworks.torch_cases import compiles, fresh, left, ours  # noqa: F401
from support import relative_error
from torch.utils import _pytree as pytree

pytestmark = pytest.mark.slow

SMALL = dict(
    hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48, vocab_size=99,
    pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
GROUPED = dict(SMALL, num_key_value_heads=2, head_dim=8)
PATCHES = dict(SMALL, image_size=32, patch_size=8)
PAIRED = dict(
    d_model=32, encoder_layers=1, decoder_layers=1, encoder_attention_heads=4, decoder_attention_heads=4,
    encoder_ffn_dim=48, decoder_ffn_dim=48, vocab_size=99, pad_token_id=0,
)  # fmt: skip
TEXT = {
    **dict.fromkeys(("bert", "roberta", "electra", "albert", "deberta-v2", "mpnet", "gpt2", "opt"), SMALL),
    **dict.fromkeys(("gpt_neox", "bloom", "falcon", "phi"), SMALL),
    **dict.fromkeys(("llama", "mistral", "qwen3", "gemma2"), GROUPED),
    "distilbert": dict(SMALL, hidden_dim=48),
    "t5": dict(SMALL, d_kv=8, d_ff=48),
    "bart": PAIRED,
}
IMAGES = {
    **dict.fromkeys(("vit", "dinov2", "beit", "clip_vision_model"), PATCHES),
    "swin": dict(image_size=32, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4),
    "convnext": dict(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
    "resnet": dict(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1]),
    "segformer": dict(hidden_sizes=[8, 16, 20, 32], depths=[1] * 4, sr_ratios=[4, 2, 1, 1]),
}
SOUND = {
    "wav2vec2": dict(SMALL, conv_dim=[16] * 3, conv_stride=[5, 2, 2], conv_kernel=[10, 3, 3]),
    "whisper": dict(PAIRED, num_mel_bins=8, max_source_positions=16),
}
TIMM = [
    "test_resnet", "test_efficientnet", "test_nfnet", "test_byobnet", "test_mambaout", "test_vit3",
    "mobilenetv3_small_050", "regnety_002",
]  # fmt: skip


def close(results, expected):
    pairs = zip(*(filter(torch.is_tensor, pytree.tree_leaves(x)) for x in (results, expected)), strict=True)
    errors = [relative_error(x, y) for x, y in pairs]
    assert errors and max(errors) < 1e-4


@pytest.mark.parametrize("name", [*TEXT, *IMAGES, *SOUND])
def test_an_architecture_from_transformers_is_wholly_ours(name, compiles, left):  # noqa: F811
    model = hub.AutoModel.from_config(hub.AutoConfig.for_model(name, **(TEXT | IMAGES | SOUND)[name])).eval()
    ids = torch.randint(3, 99, (2, 9))
    inputs = {
        "input_ids": dict(input_ids=ids, attention_mask=(torch.arange(9) < torch.tensor([[9], [6]])).long()),
        "pixel_values": dict(pixel_values=torch.randn(2, 3, 32, 32)),
        "input_values": dict(input_values=torch.randn(2, 400)),
        "input_features": dict(input_features=torch.randn(2, 8, 32)),
    }[model.main_input_name]
    inputs |= dict(decoder_input_ids=ids[:, :4]) if model.config.is_encoder_decoder else {}
    close(ours(model)(**inputs), model(**inputs))
    assert compiles and not left


@pytest.mark.parametrize("name", TIMM)
def test_an_architecture_from_timm_is_wholly_ours(name, compiles, left):  # noqa: F811
    import timm

    model = timm.create_model(name).eval()
    x = torch.randn(1, *model.default_cfg["input_size"])
    close(ours(model)(x), model(x))
    assert compiles and not left


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, compiles, left):  # noqa: F811
    model, prompt = hub.LlamaForCausalLM(hub.LlamaConfig(**GROUPED)).eval(), torch.randint(3, 99, (1, 5))
    options = dict(
        max_new_tokens=12, min_new_tokens=12, do_sample=False, cache_implementation=cache,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    expected = model.generate(prompt, **options)
    model.forward = ours(model.forward)
    for _ in range(2):
        close(model.generate(prompt, **options).logits, expected.logits)
    programs = sum(len(getattr(x, "modules", [x])) for x in compiles)
    assert programs <= 4 and not left


@pytest.mark.parametrize("name", op_db.ENTRIES)
def test_no_sample_of_an_operator_is_wrong(name):
    for samples, compiled in ((None, False), (2, True)):
        ((_, outcomes),) = op_db.sweep([name], samples, compiled)
        assert [why for kind, why in outcomes if kind == "wrong"] == []
