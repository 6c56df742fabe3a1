"""Tiny random image encoders, with each head that they can have."""

import transformers as hf
from tokenizers.processors import TemplateProcessing

from support import families
from support.tiny import randomized

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
TOWER = SIZES | {"intermediate_size": 24, "patch_size": 4, "image_size": 16}
DINO = SIZES | {"patch_size": 4, "image_size": 24}
TEXT = SIZES | {"intermediate_size": 24, "max_position_embeddings": 32, "vocab_size": 300}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": families.END}
LABELS = {"id2label": dict(enumerate(["tabby, tabby cat", "cup", "sky", "grass", "ball", "<b>"]))}


def _registers(**more):
    return hf.Dinov2WithRegistersConfig(**DINO, num_register_tokens=2, use_swiglu_ffn=True, **more)


def _beit(kind=hf.BeitConfig, **more):
    return kind(**TOWER | LABELS | {"use_relative_position_bias": True, "drop_path_rate": 0.1} | more)


MODELS = {
    "deit, two classes": lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**TOWER, **LABELS)),
    "beit, classes": lambda: hf.BeitForImageClassification(_beit()),
    "beit": lambda: hf.BeitModel(_beit(use_shared_relative_position_bias=True, use_mean_pooling=False)),
    "data2vec, classes": lambda: hf.Data2VecVisionForImageClassification(_beit(hf.Data2VecVisionConfig)),
    "msn": lambda: hf.ViTMSNModel(hf.ViTMSNConfig(**TOWER)),
    "ijepa": lambda: hf.IJepaModel(hf.IJepaConfig(**TOWER)),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**DINO)),
    "dinov2, classes": lambda: hf.Dinov2ForImageClassification(hf.Dinov2Config(**DINO, **LABELS)),
    "registers": lambda: hf.Dinov2WithRegistersModel(_registers()),
    "registers, classes": lambda: hf.Dinov2WithRegistersForImageClassification(_registers(**LABELS)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=TOWER, projection_dim=12)),
    "clip, classes": lambda: hf.CLIPForImageClassification(hf.CLIPConfig(vision_config=TOWER, **LABELS)),
    "clip, tower": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**TOWER)),
    "clip, projected": lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**TOWER, projection_dim=12)),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=TOWER)),
    "siglip, classes": lambda: hf.SiglipForImageClassification(hf.SiglipConfig(vision_config=TOWER, **LABELS)),
    "siglip, tower": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**TOWER)),
}


def build(name):
    """(model, processor)"""
    model = randomized(MODELS[name]())
    if name.startswith("siglip"):
        images, whole = hf.SiglipImageProcessorPil(size=families.SQUARE), hf.SiglipProcessor
    else:
        images, whole = (
            hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=families.SQUARE),
            hf.CLIPProcessor,
        )
    if name not in ("clip", "siglip"):
        return model, images
    words = families.tokenizer()
    words.backend_tokenizer.post_processor = TemplateProcessing(
        single="$A <end>", special_tokens=[("<end>", families.END)]
    )
    return model, whole(images, words)
