"""A tiny random model of every listed family, with real vision towers and processors.

Each has fewer KV heads than query heads, a head size other than width / heads, a window shorter than the prompt and a
soft cap small enough to bite, wherever its family allows them.
"""

import re

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rikugan.model.loading.processors import without_video
from support import block_families, experts, streams
from support.tiny import VOCAB, randomized

TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
LOCAL = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_experts_per_tok": 2}
LINEAR = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
GEMMA = {**LOCAL, "query_pre_attn_scalar": 7, "final_logit_softcapping": 1.0}

LANGUAGE = {
    "gpt2": {"n_inner": 48, "num_key_value_heads": None, "head_dim": None},
    "gpt_neox": {"num_key_value_heads": None, "head_dim": None, "rotary_pct": 0.5},
    "llama": {},
    "mistral": {"sliding_window": 4},
    "mixtral": {**EXPERTS, "num_local_experts": 5},
    "qwen2": {**LOCAL, "use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": {**EXPERTS, "num_experts": 5, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "qwen3_5_text": LINEAR,
    "gemma2": {**GEMMA, "attn_logit_softcapping": 1.0},
    "gemma3_text": GEMMA,
    "phi3": {"sliding_window": 4, "original_max_position_embeddings": 512},
    "olmo2": {},
    "granite": {
        "residual_multiplier": 0.3,
        "embedding_multiplier": 3.0,
        "logits_scaling": 4.0,
        "attention_multiplier": 0.2,
    },
    "smollm3": {"no_rope_layer_interval": 2},
    "gpt_oss": {**LOCAL, **EXPERTS, "num_local_experts": 5},
}


def text_config(model_type, **changes):
    settings = TEXT | (LANGUAGE | block_families.SETTINGS | experts.LANGUAGE | streams.LANGUAGE).get(model_type, {})
    settings |= changes
    return hf.AutoConfig.for_model(
        model_type.partition(",")[0], **{k: v for k, v in settings.items() if v is not None or k == "eos_token_id"}
    )


SPECIAL = ["<pad>", "<s>", "<img>", "<start>", "<end>", "<video>", "[IMG_BREAK]", "[IMG_END]"]
SPECIAL += ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
IMAGE, START, END, VIDEO = 2, 3, 4, 5


def tokenizer(**names):
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", extra_special_tokens=names
    )


def _template(place):
    return (
        "{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{place}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}{% endfor %}>"
    )


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
SQUARE = {"height": 16, "width": 16}


def _qwen(model_type, processor, text, tower):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, **tower}
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
    config = hf.AutoConfig.for_model(
        model_type, text_config=TEXT | {"rope_parameters": rope} | text, vision_config=tower, **ids
    )
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, merge_size=2, size={"shortest_edge": 64, "longest_edge": 1024})
    words = tokenizer(image_token="<img>", video_token="<video>")
    return config, without_video(processor)(images, words, chat_template=_template("<start><img><end>"))


def _llava(**image_options):
    config = hf.LlavaConfig(
        text_config=text_config("mistral"),
        vision_config=hf.CLIPVisionConfig(**TOWER, image_size=16),
        image_token_id=IMAGE,
        vision_feature_layer=-1,
    )
    images = hf.LlavaImageProcessorPil(size={"shortest_edge": 16}, crop_size=SQUARE, **image_options)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, hf.LlavaProcessor(
        images, tokenizer(image_token="<img>"), chat_template=_template("<img>"), **options
    )


def _internvl():
    tower = TOWER | {"image_size": [16, 16], "patch_size": [4, 4]}
    config = hf.InternVLConfig(
        text_config=text_config("qwen2"), vision_config=tower, image_token_id=IMAGE, image_seq_length=4
    )
    words = tokenizer(
        start_image_token="<start>", end_image_token="<end>", context_image_token="<img>", video_token="<video>"
    )
    images = hf.GotOcr2ImageProcessorPil(size=SQUARE, max_patches=6)
    return config, without_video(hf.InternVLProcessor)(
        images, words, image_seq_length=4, chat_template=_template("<img>")
    )


class _PixtralProcessor(hf.ProcessorMixin):
    """For where the real one, which needs torchvision, is missing. It writes the same rows of tokens."""

    image_token = "<img>"

    def __init__(self, image_processor, tokenizer, chat_template=None):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(self, images, text, return_tensors, add_special_tokens=True, **options):
        pixels = self.image_processor(images, patch_size=8, return_tensors="pt", **options)
        sizes, pieces = (pixels["image_sizes"] // 8).tolist(), text[0].split("<img>")
        grids = ["[IMG_BREAK]".join(["<img>" * columns] * rows) + "[IMG_END]" for rows, columns in sizes]
        whole = "".join(piece + grid for piece, grid in zip(pieces, [*grids, ""], strict=True))
        return {**self.tokenizer([whole], return_tensors="pt"), **pixels}


def _pixtral():
    tower = hf.PixtralVisionConfig(**TOWER, image_size=32)
    config = hf.Mistral3Config(
        text_config=text_config("mistral"), vision_config=tower, image_token_id=IMAGE, spatial_merge_size=2
    )
    images, template = hf.PixtralImageProcessorPil(size={"longest_edge": 32}), _template("<img>")
    if hf.utils.is_torchvision_available():
        return config, hf.PixtralProcessor(images, tokenizer(), 4, 2, template, image_token="<img>")
    return config, _PixtralProcessor(images, tokenizer(), template)


def _smolvlm(model_type):
    tower, place = TOWER | {"image_size": 16}, SPECIAL.index("<image>")
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text_config("llama").to_dict(),
        vision_config=tower,
        image_token_id=place,
        scale_factor=2,
        pad_token_id=0,
    )
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 16})
    if model_type == "smolvlm" and hf.utils.is_torchvision_available():
        videos = hf.SmolVLMVideoProcessor()
        return config, hf.SmolVLMProcessor(
            hf.SmolVLMImageProcessor(size=images.size, max_image_size=images.max_image_size),
            tokenizer(),
            videos,
            4,
            _template("<image>"),
        )
    return config, hf.Idefics3Processor(images, tokenizer(), image_seq_len=4, chat_template=_template("<image>"))


def _gemma3():
    ids = {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END}
    config = hf.Gemma3Config(
        text_config=text_config("gemma3_text"), vision_config=TOWER | {"image_size": 16}, mm_tokens_per_image=4, **ids
    )
    words = tokenizer(boi_token="<start>", eoi_token="<end>", image_token="<img>")
    return config, hf.Gemma3Processor(
        hf.Gemma3ImageProcessorPil(size=SQUARE), words, _template("<start>"), image_seq_length=4
    )


def _gemma4(model_type, tower, pooling):
    ids = {"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END, "video_token_id": VIDEO}
    text = text_config(f"{model_type}_text", use_bidirectional_attention="vision")
    tower = tower | {"patch_size": 4, "pooling_kernel_size": pooling}
    config = hf.AutoConfig.for_model(model_type, text_config=text, vision_config=tower, **ids)
    words = tokenizer(boi_token="<start>", eoi_token="<end>", image_token="<img>", boa_token="<s>", eoa_token="<s>")
    images = hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70, pooling_kernel_size=pooling)
    return config, without_video(hf.Gemma4Processor)(None, images, words, None, _template("<img>"))


class _Halves(hf.ViTImageProcessorPil):
    """For Llama 4's own, which needs torchvision: two tiles side by side, and then the whole image."""

    def __call__(self, images, **options):
        boxes = ((0, 0.5), (0.5, 1), (0, 1))
        tiles = [x.crop((left * x.width, 0, right * x.width, x.height)) for x in images for left, right in boxes]
        found = super().__call__(tiles, **options)
        found["aspect_ratios"] = [(1, 2)] * len(images)
        return found


def _llama4():
    widths = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 32)
    tower = TOWER | widths | {"image_size": 16, "intermediate_size": 64}
    config = hf.Llama4Config(text_config=text_config("llama4_text"), vision_config=tower, image_token_index=IMAGE)

    class Processor(hf.Llama4Processor):
        def _prompt_split_image(self, *args):
            text = super()._prompt_split_image(*args).replace("<|patch|>", "<img>")
            return re.sub(r"<\|\w+\|>", "<end>", text)

    images = _Halves(size=SQUARE)
    return config, Processor(images, tokenizer(), 4, image_token="<image>", chat_template=_template("<image>"))


_QWEN3_TOWER = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
_QWEN2_TEXT = {
    "head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
VISION = {
    "qwen2_vl": lambda: _qwen("qwen2_vl", hf.Qwen2VLProcessor, _QWEN2_TEXT, {"embed_dim": 16, "hidden_size": 32}),
    "qwen2_5_vl": lambda: _qwen(
        "qwen2_5_vl",
        hf.Qwen2_5_VLProcessor,
        _QWEN2_TEXT,
        {
            "hidden_size": 16,
            "intermediate_size": 16,
            "out_hidden_size": 32,
            "window_size": 16,
            "fullatt_block_indexes": [1],
        },
    ),
    "qwen3_vl": lambda: _qwen("qwen3_vl", hf.Qwen3VLProcessor, {}, _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": lambda: _qwen("qwen3_5", hf.Qwen3VLProcessor, LINEAR, _QWEN3_TOWER),
    "llama4": _llama4,
    "internvl": _internvl,
    "llava": _llava,
    "llava, padded": lambda: _llava(do_pad=True),
    "mistral3": _pixtral,
    "idefics3": lambda: _smolvlm("idefics3"),
    "smolvlm": lambda: _smolvlm("smolvlm"),
    "gemma3": _gemma3,
    "gemma4": lambda: _gemma4("gemma4", TOWER | {"num_key_value_heads": 2, "head_dim": 8}, 2),
    "gemma4_unified": lambda: _gemma4("gemma4_unified", {"mm_embed_dim": 16, "output_proj_dims": 16}, 1),
    "qwen4": lambda: _qwen("qwen4", hf.Qwen3VLProcessor, streams.QWEN4, _QWEN3_TOWER),
}
MIXED = [*streams.LANGUAGE, *streams.WITH_IMAGES]
"""Those whose stream is no plain sum, which many methods' tests assume."""
BLOCKS = [*block_families.LISTED, *experts.LANGUAGE, "llama4"]
"""Those with other kinds of block, and their relatives."""
ALL = [name for name in (*LANGUAGE, *VISION, "vit") if name not in (*MIXED, *BLOCKS)]


def build(name, attention=None):
    """(model, processor). By default with the kernel that transformers would choose."""
    if name == "vit":
        labels = {0: "tabby, tabby cat", 1: "cup", 2: "sky", 3: "grass", 4: "ball", 5: "<b>"}
        config = hf.ViTConfig(**TOWER | {"num_hidden_layers": 4}, image_size=16, id2label=labels)
        auto, processor = hf.AutoModelForImageClassification, hf.ViTImageProcessorPil(size=SQUARE)
    elif name in VISION:
        auto, (config, processor) = hf.AutoModelForImageTextToText, VISION[name]()
    else:
        auto, config, processor = hf.AutoModelForCausalLM, text_config(name), tokenizer()
    return streams.with_buffers(randomized(auto.from_config(config, attn_implementation=attention))), processor
