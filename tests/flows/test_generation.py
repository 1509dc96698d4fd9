"""Models that generate."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch

from opgap.configs.errors import ConfigError
from opgap.configs.loading import Request
from opgap.configs.models import ModelConfig
from opgap.tasks.engine.inputs.sources.loading import load_model
from tests.helpers import ROOT, fix, opgap_command, plug_in, stored_values
from tests.models import language
from tests.planted_llama import WRONG_FROM, PlantedLlamaTarget

TOKENS = 16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return language.save_llama(tmp_path_factory.mktemp("generation")).parent


@pytest.fixture(scope="module")
def llama(folder):
    generate = {"prompts": str(folder / "prompts.txt"), "tokens": TOKENS}
    return {"source": f"hf:{folder / 'llama'}", "generate": generate}


@pytest.fixture(scope="module")
def plain(sweep, llama):
    return sweep([llama], ["xnnpack-fp32"])


@pytest.fixture(scope="module")
def planted(sweep, llama):
    @functools.cache
    def cell(name):
        own = {"fault": "rotary", "precision": "8da4w"} if name == "noisy" else {"fault": name}
        with pytest.MonkeyPatch.context() as patch:
            plug_in(patch, "planted", PlantedLlamaTarget)
            return sweep([llama], [{"name": name, "backend": "planted", **own}]).cells[0]

    return cell


def greedy(folder):
    """transformers' own model, and each prompt's length and tokens."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "llama")
    chats = ([{"role": "user", "content": prompt}] for prompt in language.PROMPTS)
    prompts = [tokenizer.apply_chat_template(it, return_tensors="pt")["input_ids"] for it in chats]
    answers = [(it.shape[1], model.generate(it, max_new_tokens=TOKENS)) for it in prompts]
    return model, tokenizer, answers


def test_in_float_the_texts_are_those_of_transformers(plain, folder):
    (cell,), (_, tokenizer, answers) = plain.cells, greedy(folder)
    texts = tuple(
        tokenizer.decode(ids[0, start:], skip_special_tokens=True) for start, ids in answers
    )
    found = cell.generation
    assert (found.reference_text, found.device_text, found.first_divergence) == (texts, texts, None)
    assert (cell.verdict, found.top1_agreement, len(found.by_position)) == ("pass", 1.0, TOKENS)
    assert cell.operators.measured == cell.operators.total


def test_one_core_finds_what_several_do(sweep, llama, tmp_path):
    one, two = (
        sweep([llama], ["xnnpack-8da4w"], store=tmp_path / str(it), workers=it) for it in (1, 2)
    )
    (alone,), (shared,) = one.cells, two.cells
    assert Path(alone.files.program).read_bytes() == Path(shared.files.program).read_bytes()
    assert stored_values(alone.files.device, "operator") == stored_values(
        shared.files.device, "operator"
    )
    harms = [{it.name: it.harm_kl for it in cell.generation.layers} for cell in (alone, shared)]
    assert harms[0] == pytest.approx(harms[1], rel=1e-3)
    assert (alone.operators, len(harms[0]) > 1) == (shared.operators, True)
    assert not any("fork has failed" in it.read_text() for it in tmp_path.glob("*/runs/*/logs/*"))


def test_a_template_that_prints_the_date_gives_the_same_prompts_every_night(folder, tmp_path):
    shutil.copytree(folder / "llama", tmp_path / "llama")
    year = "{{ 'a' if strftime_now('%Y-%m-%d') == '2025-01-01' else 'b' }}"
    (tmp_path / "llama/chat_template.jinja").write_text(year + " {{ messages[0].content }}")
    generate = {"prompts": str(folder / "prompts.txt"), "tokens": 1}
    model = Request(folder=tmp_path).validated(
        ModelConfig, {"source": "hf:llama", "generate": generate}
    )
    assert language.WORDS[load_model(model).drives[0].prefix[0, 0]] == "a"


def test_a_few_calls_are_tapped_and_a_token_stores_one_row_of_each_cache(plain):
    import pyarrow.parquet as pq

    (cell,) = plain.cells
    rows = pq.read_table(cell.files.device).to_pylist()
    assert (
        3 <= len({(row["sample"], row["call"]) for row in rows if row["kind"] == "operator"}) <= 6
    )
    keys = [row for row in rows if row["node_id"] == "key_cache_1" and row["sample"] == 1]
    assert [row["changed_rows"] for row in keys] == [[*range(5)], *([at] for at in range(5, 20))]
    whole = plain.tensor(cell.name, keys[0]["debug_handle"], sample=1, call=3)
    assert whole.any((0, 1, 3)).tolist() == [True] * 8 + [False] * 15


def kl_of_torchaos_own_model(folder):
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    model, _, answers = greedy(folder)

    def logits():
        return torch.cat([model(ids).logits[0, start - 1 : -1] for start, ids in answers]).detach()

    right = logits().log_softmax(-1)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    return float((right.exp() * (right - logits().log_softmax(-1))).sum(-1).mean())


def test_in_four_bits_the_kl_is_that_of_torchaos_own_model(sweep, llama, folder):
    (cell,) = sweep([llama], [{"backend": "xnnpack", "precision": "8da4w"}]).cells
    assert cell.generation.kl == pytest.approx(kl_of_torchaos_own_model(folder), rel=0.1)


@pytest.mark.big
def test_in_four_bits_the_noise_is_ranked_by_layer_and_cured(sweep, store, llama, folder):
    strict = {**llama, "generate": {**llama["generate"], "max_kl": 0.004}, "metrics": ["kl", "wer"]}
    small = {"name": "small", "backend": "xnnpack", "precision": "8da4w", "embedding": "int4"}
    # Cells that pass are spared their tapped lowering, which is the longest.
    lenient = {**llama, "generate": {**llama["generate"], "max_kl": 1, "min_top1_agreement": 0}}
    (smaller,) = sweep([lenient], [small], taps="failing").cells
    run = sweep([strict], ["xnnpack-8da4w", "xnnpack-bf16"], taps="failing")
    cell, half = run.cells
    found, kl = cell.generation, kl_of_torchaos_own_model(folder)
    assert (cell.verdict, found.diagnosis, found.kl) == ("gap", "noise", pytest.approx(kl, rel=0.1))
    assert cell.metrics[0].device == pytest.approx(found.kl)
    assert (cell.metrics[1].device > 0) == (found.device_text != found.reference_text)
    harms = [layer.harm_kl for layer in found.layers]
    assert (len(harms), harms) == (3, sorted(harms, reverse=True))
    assert smaller.program_bytes < cell.program_bytes
    assert (half.verdict, half.operators.delegated > half.operators.total / 4) == ("pass", True)
    cured = fix(store, run, cell.name).cells[0]
    assert (cured.cure.simulated_trials > 0, cured.cure.unseen.kl < found.kl / 2) == (True, True)


@pytest.mark.parametrize(
    ("target", "module", "kind"),
    [
        ("late", "layers.1.self_attn", "cache"),
        pytest.param("saturating", "layers.0.self_attn", "cache", marks=pytest.mark.big),
        pytest.param("rotary", "rotary_emb", "position", marks=pytest.mark.big),
        pytest.param("noisy", "rotary_emb", "position", marks=pytest.mark.big),
    ],
)
def test_a_planted_fault_is_named_with_its_layer_and_first_call(planted, target, module, kind):
    cell = planted(target)
    (culprit,) = cell.culprits
    prompt_length = len(language.PROMPTS[culprit.sample].split()) + 2
    first_call = WRONG_FROM - prompt_length + 1 if kind == "position" else 0
    assert (culprit.modules, culprit.first_call) == ((f"model.model.{module}",), first_call)
    assert (cell.verdict, cell.generation.diagnosis) == ("gap", kind)


def test_a_cache_that_is_written_late_says_which_rows(planted):
    state = planted("late").state[0]
    assert (state.name, state.misplaced) == (
        "key_cache_1",
        "call 0 writes rows 1 to 7, and the float model rows 0 to 6",
    )


def test_an_encoder_decoder_has_the_logits_of_the_whole_model(sweep, folder, llama):
    model, generate = (
        language.save_t5(folder),
        {**llama["generate"], "tokens": 3, "chat_template": False},
    )
    source = {
        "source": f"hf:{folder / 't5'}",
        "tokenizer": str(folder / "llama"),
        "generate": generate,
    }
    (cell,) = sweep([source], ["portable-fp32"]).cells
    (ids,) = stored_values(cell.files.inputs, "input", sample=0, call=0)
    (logits,) = stored_values(cell.files.device, "output", sample=0, call=1)
    expected = model(torch.tensor(ids), decoder_input_ids=torch.tensor([[0]])).logits
    torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=1e-4)
    assert cell.verdict == "pass"


@pytest.mark.big
def test_whisper_transcribes_as_transformers_does(server, store):
    import transformers
    from scipy.io import wavfile

    name, recording = "openai/whisper-tiny", ROOT / "configs/samples/speech/test/austen-0880.wav"
    done = opgap_command(
        "run", "--model", f"hf:{name}", "--prompts", recording, "--json", "--store", store
    )
    (cell,) = json.loads(done.stdout)["cells"]
    processor = transformers.AutoProcessor.from_pretrained(name)
    rate, wave = wavfile.read(recording)
    features = processor(wave / 2**15, sampling_rate=rate, return_tensors="pt").input_features
    tokens = transformers.WhisperForConditionalGeneration.from_pretrained(name).generate(features)
    texts = processor.batch_decode(tokens, skip_special_tokens=True)
    assert (cell["verdict"], cell["generation"]["device_text"]) == ("pass", texts)
    assert [call["method"] for call in cell["calls"][:3]] == ["encoder", "decoder", "decoder"]


@pytest.mark.big
def test_parakeet_passes_as_three_methods_and_lowers_for_vulkan(sweep, store):
    model = {
        "source": "tests.models.language:parakeet",
        "dims": {"frames": [17, 128]},
        "shapes": {"encoder.features": [1, "frames", 16]},
    }
    run = sweep([model], ["xnnpack-fp32", "vulkan-fp32"])
    xnnpack, vulkan = run.cells
    assert (xnnpack.verdict, xnnpack.free_runs[0].matches) == ("pass", True)
    assert {call.method for call in xnnpack.calls} == {"encoder", "predictor", "joint"}
    assert len(xnnpack.sizes) > 5
    assert (vulkan.stages["lower"], vulkan.partitions > 2) == ("ran", True)
    shown = opgap_command(
        "show", run.id, vulkan.name, "--plan", "--store", store, COLUMNS=200
    ).stdout
    assert all(part in shown for part in ("in float32[1, features.1, 16]", "in SymInt "))


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"models": ["timm:resnet18"], "prompts": ["README.md"]}, "is for an hf: model"),
        ({"models": ["hf:a/b"], "tokens": 3}, "--tokens needs --prompts"),
        ({"models": ["hf:a/b"], "prompts": ["README.md"], "tokens": 5000}, "4096"),
        (
            {"models": ["hf:a/b"], "prompts": ["README.md"], "inputs": ["configs/samples"]},
            "take the place",
        ),
    ],
)
def test_wrong_settings_are_refused_before_anything_runs(fields, said):
    with pytest.raises(ConfigError, match=said):
        Request(folder=ROOT, **fields).load()


@pytest.mark.system
@pytest.mark.parametrize("family", ["Lfm2", "Qwen3_5Text"])
def test_a_hybrid_model_generates_what_transformers_does(sweep, tmp_path, family):
    import torch
    import transformers

    folder = language.save_llama(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    sizes |= {f"linear_{it}_head_dim": 8 for it in ("key", "value")}
    sizes |= {f"linear_num_{it}_heads": 2 for it in ("key", "value")}
    layers = ["conv" if family == "Lfm2" else "linear_attention", "full_attention"]
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(language.WORDS), layer_types=layers, eos_token_id=None, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    generate = {"prompts": str(tmp_path / "prompts.txt"), "tokens": 6}
    (cell,) = sweep([{"source": f"hf:{folder}", "generate": generate}], ["xnnpack-fp32"]).cells
    ids = [language.WORDS.index(it) for it in f"user {language.PROMPTS[0]} bot".split()]
    said = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    text = " ".join(language.WORDS[it] for it in said if it != 1)
    assert (cell.verdict, cell.generation and cell.generation.device_text[0]) == ("pass", text)
