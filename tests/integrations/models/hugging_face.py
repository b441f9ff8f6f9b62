"""What else transformers, tokenizers and peft put in a checkpoint. Nothing here comes from a hub."""

import io
import json
import tempfile
from contextlib import chdir
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import peft
import tokenizers
import torch
import transformers
from torch import nn

from tests.integrations.models import architectures
from tests.integrations.models.architectures import IDS, IS_RELEASE_5, build, exercise, forward, used
from tests.integrations.models.replay import FORMS, Case

TEXTS = ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen liquor jugs <mark>"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(TEXTS[0].split())), "##s", "box", "jug"]


def edited_bert():
    model = build("BertForMaskedLM")
    model.resize_token_embeddings(56, mean_resizing=False)
    model.cls.predictions.transform = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    model.bert.encoder.layer[0].requires_grad_(False)
    model.bert.embeddings.dropout.p = 0.3
    return model


def reloaded_mixtral():
    """`from_pretrained` leaves more in a model than its constructor does."""
    with tempfile.TemporaryDirectory() as folder:
        build("MixtralForCausalLM").save_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def exported(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return exercise(transformers.AutoModelForCausalLM.from_pretrained(folder)), exercise(model)


def training(model, schedule="cosine", optimizer=torch.optim.AdamW):
    optimizer = optimizer([each for each in model.parameters() if each.requires_grad], lr=0.01)
    extras = (
        {"min_lr": 1e-3} if "min_lr" in schedule else {"num_decay_steps": 5} if "decay" in schedule else {}
    )
    scheduler = transformers.get_scheduler(schedule, optimizer, 2, 8, extras)
    return {"scheduler": scheduler, "optimizer": optimizer, "model": model}


def train(state, steps=3):
    model, optimizer = state["model"].train(), state["optimizer"]
    for _ in range(steps):
        (model(IDS, labels=IDS).loss if hasattr(model, "config") else model(IDS.float()).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        state["scheduler"].step()
    return model.state_dict(), optimizer.param_groups[0]["lr"]


def bpe():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=48, special_tokens=["<unk>", "<pad>"], show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def edit_bare(tokenizer):
    tokenizer.add_special_tokens(["<mark>"])
    tokenizer.enable_padding(length=40)


def use_bare(tokenizer):
    return [(each.ids, each.offsets, tokenizer.decode(each.ids)) for each in tokenizer.encode_batch(TEXTS)]


def wordpiece():
    if IS_RELEASE_5:
        return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("vocab.txt").write_text("\n".join(WORDS))
        return transformers.BertTokenizerFast("vocab.txt")


@cache
def sentencepiece_model():
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=32, num_threads=1, minloglevel=2
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return model.getvalue(), {"<pad>": 32} | {pieces.id_to_piece(index): index for index in range(32)}


def from_files(name, *arguments):
    """Its files are gone by the time it is saved."""
    model, vocabulary = sentencepiece_model()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spm").write_bytes(model)
        Path(folder, "json").write_text(json.dumps(vocabulary))
        return getattr(transformers, name)(*(f"{folder}/{each}" for each in arguments))


def edit_tokenizer(tokenizer):
    tokenizer.add_special_tokens({f"{'extra' if IS_RELEASE_5 else 'additional'}_special_tokens": ["<mark>"]})
    tokenizer.padding_side = "left"
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}<mark>{% endfor %}"


def use_tokenizer(tokenizer):
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "fox"}])
    return batch, chat, len(tokenizer), tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)


def tokenizer_case(make, forms=("entry",)):
    return Case(make, use_tokenizer, edit_tokenizer, forms)


def audio_processor():
    extractor = transformers.Wav2Vec2FeatureExtractor()
    return transformers.Wav2Vec2Processor(extractor, from_files("Wav2Vec2CTCTokenizer", "json"))


def image_processor():
    return transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)


def lora(name="GPT2LMHeadModel", config=peft.LoraConfig, task="CAUSAL_LM", **settings):
    return peft.get_peft_model(build(name), config(task_type=task, **settings))


def perturb(model):
    """New adapters change nothing, so losing them would not show."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10


def use_adapter(model):
    result = {"trainable": [name for name, each in model.named_parameters() if each.requires_grad]}
    result["output"] = forward(model.eval())[0]
    if model.can_generate():
        result["generated"] = model.generate(input_ids=IDS, max_new_tokens=3, do_sample=True)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_embedding_layers=False)
        result["exported"] = sorted(each.name for each in Path(folder).iterdir())
    if not model.active_peft_config.is_prompt_learning:
        with model.disable_adapter():
            result["base"] = forward(model)[0]
        result["merged"] = forward(model.merge_and_unload())[0]
    return result


def adapter_case(*arguments, forms=("entry",), **settings):
    return Case(partial(lora, *arguments, **settings), use_adapter, perturb, forms)


def two_adapters():
    model = lora("LlamaForCausalLM")
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.set_adapter("second")
    return model


SOUND = np.sin(np.arange(800, dtype="float32"))
PICTURE = (np.arange(12 * 16 * 3) % 251).astype("uint8").reshape(12, 16, 3)
SCHEDULES = [
    each.value for each in transformers.SchedulerType if each.value not in ("reduce_lr_on_plateau", "greedy")
]

CASES = {
    **architectures.CASES,
    "edited": Case(edited_bert, exercise, used),
    "from_pretrained": Case(reloaded_mixtral, exported),
    "bare_layer": Case(
        lambda: build("LlamaForCausalLM").model.layers[0].self_attn,
        lambda layer: layer(torch.ones(1, 3, 16), (torch.ones(1, 3, 8), torch.ones(1, 3, 8)), None)[0],
    ),
    "optimizer": Case(lambda: training(edited_bert()), train, train),
    "adafactor": Case(
        lambda: training(
            build("T5ForConditionalGeneration"),
            optimizer=partial(transformers.Adafactor, relative_step=False),
        ),
        train,
        train,
    ),
    **{
        f"schedule_{name}": Case(lambda name=name: training(nn.Linear(6, 1), name), train, train)
        for name in SCHEDULES
    },
    "config": Case(
        transformers.CLIPConfig,
        lambda config: config.to_json_string(use_diff=False),
        lambda config: config.text_config.update(
            {"hidden_size": 64, "id2label": {0: "no", 1: "yes"}, "own": 1}
        ),
        FORMS,
    ),
    "generation_config": Case(
        transformers.GenerationConfig,
        lambda config: build("GPT2LMHeadModel").eval().generate(IDS, generation_config=config),
        lambda config: config.update(do_sample=True, top_k=3, max_new_tokens=5, pad_token_id=0),
        FORMS,
    ),
    "bare_tokenizer": Case(bpe, use_bare, edit_bare, FORMS),
    "bare_implementation": Case(
        lambda: tokenizers.BertWordPieceTokenizer({word: index for index, word in enumerate(WORDS)}),
        use_bare,
        edit_bare,
    ),
    "wordpiece": tokenizer_case(wordpiece, FORMS),
    "bpe": tokenizer_case(
        lambda: transformers.PreTrainedTokenizerFast(tokenizer_object=bpe(), pad_token="<pad>")
    ),
    "python_tokenizer": tokenizer_case(transformers.ByT5Tokenizer),
    "collator": Case(
        lambda: transformers.DataCollatorForLanguageModeling(wordpiece(), mlm_probability=0.5),
        lambda collator: collator([[5, 6, 7, 8], [9, 10]]),
    ),
    "batch": Case(lambda: {"batch": wordpiece()(TEXTS, padding=True, return_tensors="pt")}, dict),
    "feature_extractor": Case(
        transformers.WhisperFeatureExtractor,
        lambda extractor: extractor(SOUND, sampling_rate=16000),
        lambda extractor: setattr(extractor, "n_samples", 1600),
        FORMS,
    ),
    "lora": adapter_case(forms=FORMS, fan_in_fan_out=True, lora_dropout=0.1),
    "lora_training": Case(lambda: training(lora("LlamaForCausalLM", lora_dropout=0.1)), train, train),
    "lora_checkpointing": Case(
        lambda: training(
            peft.get_peft_model(architectures.checkpointing("Qwen3ForCausalLM"), peft.LoraConfig())
        ),
        train,
        train,
    ),
    "lora_seq2seq": adapter_case("T5ForConditionalGeneration", task="SEQ_2_SEQ_LM"),
    "lora_with_head": adapter_case("DebertaV2ForSequenceClassification", task="SEQ_CLS"),
    "dora": adapter_case("LlamaForCausalLM", use_dora=True, target_modules="all-linear"),
    "two_adapters": Case(two_adapters, use_adapter, perturb),
    "ia3": adapter_case("LlamaForCausalLM", peft.IA3Config),
    "prefix_tuning": adapter_case("GPT2LMHeadModel", peft.PrefixTuningConfig, num_virtual_tokens=2),
    "prompt_tuning": adapter_case("GPT2LMHeadModel", peft.PromptTuningConfig, num_virtual_tokens=2),
}

if find_spec("sentencepiece"):
    CASES |= {
        "sentencepiece": tokenizer_case(partial(from_files, "BertGenerationTokenizer", "spm")),
        "siglip_tokenizer": tokenizer_case(partial(from_files, "SiglipTokenizer", "spm"), FORMS),
        "marian_tokenizer": tokenizer_case(partial(from_files, "MarianTokenizer", "spm", "spm", "json")),
        "audio_processor": Case(
            audio_processor,
            lambda processor: processor(audio=SOUND, text="fox", sampling_rate=16000),
            lambda processor: setattr(processor.feature_extractor, "do_normalize", False),
        ),
    }
if find_spec("sentencepiece") and not IS_RELEASE_5:  # Later these are built on `tokenizers`.
    CASES |= {
        name: tokenizer_case(partial(from_files, name, "spm"))
        for name in ("DebertaV2Tokenizer", "GemmaTokenizer", "T5Tokenizer")
    }
if find_spec("PIL"):
    CASES |= {
        "image_processor": Case(
            image_processor,
            lambda processor: processor(PICTURE),
            lambda processor: setattr(processor, "image_mean", (0.1, 0.2, 0.3)),
        ),
        "processor": Case(
            lambda: transformers.CLIPProcessor(image_processor(), wordpiece()),
            lambda processor: processor(images=PICTURE, text=TEXTS, padding=True),
            lambda processor: edit_tokenizer(processor.tokenizer),
            FORMS,
        ),
    }
