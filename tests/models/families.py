"""A tiny random model of each family that optimum-executorch lists, and of those that nest one."""

import torch
import transformers

from tests.models.hub import word_tokenizer

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 63,
}
VISION = {**TEXT, "image_size": 32, "patch_size": 16}
STAGES = {"image_size": 32, "depths": [1, 1], "embed_dim": 8}
DECODERS = (
    "codegen", "gemma", "gemma2", "gemma3_text", "glm", "gpt2", "gptj", "gpt_neox",
    "gpt_neox_japanese", "granite", "llama", "mistral", "olmo", "phi", "phi3", "qwen2", "qwen3",
    "smollm3", "starcoder2",
)  # fmt: skip
ENCODERS = "albert", "bert", "distilbert", "eurobert", "roberta", "xlm-roberta"
PICTURES = {
    "beit": VISION,
    "cvt": {"embed_dim": [8, 8, 8], "num_heads": [1, 1, 1], "depth": [1, 2, 3]},
    "deit": VISION,
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "focalnet": {**STAGES, "hidden_sizes": [8, 16], "focal_levels": [1, 1]},
    "mobilevit": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
    "mobilevitv2": {"width_multiplier": 0.125, "n_attn_blocks": [1, 1, 1]},
    "pvt": {"image_size": 32, "depths": [1] * 4, "hidden_sizes": [8] * 4}
    | {"num_attention_heads": [1] * 4},
    "swin": {**STAGES, "num_heads": [1, 1], "window_size": 2},
    "vit": VISION,
}
SEQUENCES = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32}
SEQUENCES |= {"decoder_ffn_dim": 32, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
BACKBONE = {"model_type": "resnet", "depths": [1, 1], "hidden_sizes": [8, 8], "embedding_size": 8}
CONFORMER = {"num_layers": 1, "hidden_dim": 16, "num_heads": 2, "dim_head": 8, "output_dim": 8}
FAMILIES = {
    **dict.fromkeys(DECODERS, ("CausalLM", TEXT)),
    **dict.fromkeys(("codegen", "gptj"), ("CausalLM", TEXT | {"rotary_dim": 4})),
    **dict.fromkeys(ENCODERS, ("MaskedLM", TEXT)),
    **{name: ("ImageClassification", own) for name, own in PICTURES.items()},
    "t5": ("Seq2SeqLM", {**TEXT, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0}),
    "whisper": ("SpeechSeq2Seq", {**SEQUENCES, **TEXT, "decoder_start_token_id": 1}),
    "detr": ("ObjectDetection", {**SEQUENCES, "backbone_config": BACKBONE, "num_queries": 4}),
    "clip": ("", {"text_config": TEXT, "vision_config": VISION}),
    "siglip": ("", {"text_config": TEXT, "vision_config": VISION}),
    "gemma3": (
        "ImageTextToText",
        {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "granite_speech": (
        "SpeechSeq2Seq",
        {
            "text_config": {**TEXT, "model_type": "granite"},
            "encoder_config": CONFORMER,
            "projector_config": {**TEXT, "encoder_hidden_size": 16},
            "has_lora_adapter": False,
        },
    ),
    "voxtral": (
        "Seq2SeqLM",
        {"text_config": {**TEXT, "model_type": "llama"}, "audio_config": TEXT},
    ),
}


def save_family(name, folder):
    task, sizes = FAMILIES[name]
    torch.manual_seed(0)
    # Some configurations work out a head's size, and refuse to be told.
    known = transformers.CONFIG_MAPPING[name]
    sizes = {
        key: it for key, it in sizes.items() if not isinstance(getattr(known, key, None), property)
    }
    kind = getattr(transformers, f"AutoModel{'For' * bool(task)}{task}")
    config = known(**sizes)
    # DeiT has two classifiers to choose from.
    config.architectures = ["DeiTForImageClassification"] if name == "deit" else None
    model = kind.from_config(config)
    model.save_pretrained(folder)
    if model.main_input_name == "input_ids":
        word_tokenizer().save_pretrained(folder)
    if name == "whisper":
        transformers.WhisperFeatureExtractor().save_pretrained(folder)
    elif name == "detr":
        size = {"shortest_edge": 32, "longest_edge": 64}
        transformers.DetrImageProcessor(size=size).save_pretrained(folder)
    elif name in PICTURES or name in ("clip", "siglip"):
        side = 64 if "mobilevit" in name else 32
        transformers.ViTImageProcessor(size={"height": side, "width": side}).save_pretrained(folder)
    return folder
