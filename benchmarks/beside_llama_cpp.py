"""python -m benchmarks.beside_llama_cpp MODEL FOLDER [PROGRAM.pte]...

The KL of some programs, and of llama.cpp's formats, on the model's own answers to questions.txt.
llama.cpp's tools make its weights, and PyTorch runs them. That spares them its rounding of
activations. It needs those tools on PATH and the package gguf, and prints JSON.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from executorch.runtime import Runtime
from transformers import AutoModelForCausalLM, AutoTokenizer

# isort: split
import executorch.kernels.quantized  # noqa: F401

from benchmarks.generate_plainly import kl

FORMATS = ("Q4_0", "IQ4_NL", "Q4_K_M")
_TOKENS, _WRITTEN_TEXTS, _WRITTEN_TOKENS, _CHUNK = 32, 64, 96, 8


def _interleaved(name: str, weight: torch.Tensor, config: Any, undo: bool = False) -> torch.Tensor:
    """llama.cpp rotates neighbouring channels, and transformers the two halves."""
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    if not (count := heads.get(name.split(".")[-2])):
        return weight
    shape = (count, -1, 2) if undo else (count, 2, -1)
    return torch.unflatten(weight, 0, shape).transpose(1, 2).flatten(0, 2)


def _write_gguf(model: Any, tokenizer: Any, names: Any, file: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    words = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    writer.add_token_types(
        [kinds[at in tokenizer.added_tokens_decoder] for at in range(len(words))]
    )
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(it) for it in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    for name, weight in model.named_parameters():
        writer.add_tensor(names[name], _interleaved(name, weight, config).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantized_files(
    model: Any, tokenizer: Any, start: Any, folder: Path, names: Any
) -> Iterator[Path]:
    """Its importance matrix comes from chats that the model has written, as opgap's calibration."""
    whole, text, matrix = folder / "f32.gguf", folder / "written.txt", folder / "imatrix.gguf"
    _write_gguf(model, tokenizer, names, whole)
    torch.manual_seed(0)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": _WRITTEN_TOKENS}
    written = model.generate(start.expand(_WRITTEN_TEXTS, -1), **options)
    text.write_text("\n".join(tokenizer.batch_decode(written)))
    command: list[Any] = ["llama-imatrix", "-m", whole, "-f", text, "-o", matrix, "--parse-special"]
    subprocess.run([*command, "--no-ppl"], check=True, capture_output=True)
    for name in FORMATS:
        command = ["llama-quantize", "--imatrix", matrix, whole, folder / f"{name}.gguf", name]
        subprocess.run(command, check=True, capture_output=True)
        yield folder / f"{name}.gguf"


def _on_xnnpack(file: str, texts: list[tuple[int, Any]]) -> Iterator[torch.Tensor]:
    method = Runtime.get().load_program(file).load_method("forward")
    for given, ids in texts:
        # Each text writes over the cache, and the mask hides the rest.
        places = torch.arange(ids.shape[1] - 1)
        parts = (method.execute([ids[:, it], it])[0][0].clone() for it in places.split(_CHUNK))
        yield torch.cat([*parts])[given - 1 :]


@torch.no_grad()
def main(name: str, folder: str, *programs: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    options = {"add_generation_prompt": True, "return_tensors": "pt"}
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": it}], **options)["input_ids"]
        for it in Path(__file__).with_name("questions.txt").read_text().splitlines()
    ]
    texts = [
        (it.shape[1], model.generate(it, do_sample=False, max_new_tokens=_TOKENS)) for it in prompts
    ]

    def logits() -> torch.Tensor:
        return torch.cat([model(ids).logits[0, given - 1 : -1] for given, ids in texts])

    right = logits()
    found = {
        it: (Path(it).stat().st_size, kl(right, torch.cat([*_on_xnnpack(it, texts)])))
        for it in programs
    }
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    names = {it: known.get_name(it, try_suffixes=[".weight"]) for it, _ in model.named_parameters()}
    shared = int((prompts[0][0, :32] == prompts[1][0, :32]).cumprod(0).sum())
    files = [*_quantized_files(model, tokenizer, prompts[0][:, :shared], Path(folder), names)]
    for file in files:
        stored = {it.name: it for it in gguf.GGUFReader(file).tensors}
        for own, weight in model.named_parameters():
            values = gguf.dequantize(stored[names[own]].data, stored[names[own]].tensor_type)
            weight.copy_(_interleaved(own, torch.tensor(values), model.config, undo=True))
        found[file.stem] = file.stat().st_size, kl(right, logits())
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
