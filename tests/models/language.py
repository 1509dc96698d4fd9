"""Tiny language and speech models with random weights, which need no download."""

import torch
from torch import nn

import opgap

WORDS = "<unk> <end> a b c d e f g h i j k l m n o p q r s t u v w x y z user bot".split()  # noqa: SIM905
PROMPTS = ["a b c d e", "z y x"]


def save_llama(folder):
    """With a tokenizer, a chat template, and the prompts beside it."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "user {{ messages[0].content }} bot"
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.15,
        eos_token_id=None,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.repetition_penalty = 1.3
    model.save_pretrained(folder / "llama")
    tokenizer.save_pretrained(folder / "llama")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    return folder / "llama"


class ParakeetEncoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.encoder, self.projector = model.encoder, model.encoder_projector

    def forward(self, features):
        return self.projector(self.encoder(input_features=features).last_hidden_state)


class Predictor(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.decoder = model.decoder

    def forward(self, token, hidden, cell):
        output, (hidden, cell) = self.decoder.lstm(self.decoder.embedding(token), (hidden, cell))
        return self.decoder.decoder_projector(output), hidden, cell


def parakeet():
    import transformers

    encoder = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "subsampling_conv_channels": 4,
        "num_mel_bins": 16,
        "conv_kernel_size": 3,
        "initializer_range": 0.3,
    }
    config = transformers.ParakeetTDTConfig(
        encoder_config=encoder,
        vocab_size=12,
        blank_token_id=11,
        decoder_hidden_size=8,
        num_decoder_layers=1,
    )
    model, blank, durations = transformers.ParakeetForTDT(config).eval(), 11, config.durations
    start = torch.tensor([[blank]]), torch.zeros(1, 1, 8), torch.zeros(1, 1, 8)

    def transcribe(methods, length):
        frames, tokens = methods["encoder"](torch.randn(1, length, 16)), []
        predicted, *state = methods["predictor"](*start)
        time = 0
        while time < frames.shape[1]:
            logits = methods["joint"](predicted, frames[:, time : time + 1])[0, 0]
            token = int(logits[: blank + 1].argmax())
            if token != blank:
                tokens.append(token)
                predicted, *state = methods["predictor"](torch.tensor([[token]]), *state)
            time += max(durations[int(logits[blank + 1 :].argmax())], 1)
        return tokens

    return opgap.Model(
        methods={
            "encoder": (ParakeetEncoder(model).eval(), (torch.randn(1, 64, 16),)),
            "predictor": (Predictor(model).eval(), start),
            "joint": (model.joint, (torch.randn(1, 1, 8), torch.randn(1, 1, 8))),
        },
        drive=lambda methods: [transcribe(methods, length) for length in (33, 64, 120)],
    )


def save_t5(folder):
    """Beside the Llama, whose tokenizer it takes. Its logits are scaled before its head."""
    import transformers

    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(folder / "t5")
    return model
