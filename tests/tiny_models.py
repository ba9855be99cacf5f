"""Tiny random models, with a tokenizer and prompts, made offline in a fraction of a second."""

import hashlib
import json
import random
from dataclasses import dataclass
from pathlib import Path

SPECIAL_TOKENS = ["<eos>", "<unk>", "<system>", "<user>", "<assistant>", "<end>"]
WORDS = [f"w{number}" for number in range(len(SPECIAL_TOKENS), 100)]
"""The word wN is token N."""
EOS = 0
ABSENT = object()
"""Leaves a key out of a model's config."""
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@dataclass(frozen=True)
class TinyPair:
    student: Path
    teacher: Path
    prompts: Path

    @property
    def flags(self):
        """All that `train` needs but --run-dir and --steps: four tasks a step. Later flags win."""
        return [
            *("--student", str(self.student), "--teacher", str(self.teacher), "--prompts", str(self.prompts)),
            *("--batch-size", "8", "--task-size", "2", "--max-new-tokens", "6", "--lr", "0.003"),
        ]


def save_pair(folder, architecture="gpt2", *, prompts=24):
    """A student, a teacher and prompts.jsonl under `folder`. The architecture is a model type."""
    folder = Path(folder)
    return TinyPair(
        save_model(folder / "student", architecture, seed=1),
        save_model(folder / "teacher", architecture, seed=2),
        save_prompts(folder / "prompts.jsonl", prompts),
    )


def save_model(folder, architecture="gpt2", *, seed=1, tokenizer=None, **config):
    build_model(architecture, seed=seed, **config).save_pretrained(folder)
    (tokenizer or build_tokenizer()).save_pretrained(folder)
    return Path(folder)


def build_model(architecture="gpt2", *, seed=1, **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    shape = {
        "vocab_size": 100,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "initializer_range": 0.3,  # large, so that two seeds really disagree
        "bos_token_id": None,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    shape = {name: value for name, value in (shape | config).items() if value is not ABSENT}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **shape))


def build_tokenizer(words=WORDS, *, eos="<eos>", bos=None, chat_template=None):
    """One token a word. As in GPT-2, padding is the EOS token."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: number for number, token in enumerate([*SPECIAL_TOKENS, *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, vocabulary[bos])]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=eos,
        pad_token=eos,
        bos_token=bos,
        unk_token="<unk>",
        chat_template=chat_template,
    )


def make_prompts(count, *, seed=0):
    """Distinct prompts of 2 to 9 words."""
    choices = random.Random(seed)
    prompts = {}
    while len(prompts) < count:
        prompts[" ".join(choices.choices(WORDS, k=choices.randint(2, 9)))] = None
    return list(prompts)


def save_prompts(file, count=24, *, seed=0):
    return save_rows(file, [{"prompt": prompt} for prompt in make_prompts(count, seed=seed)])


def save_rows(file, rows):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(file)


def weights_hash(run_dir):
    """Equal for two runs exactly when the weights in their final/ folders are, bit for bit."""
    from safetensors import deserialize

    files = sorted(Path(run_dir, "final").glob("*.safetensors"))
    assert files, f"{run_dir}/final holds no weights"
    digest = hashlib.sha256()
    for file in files:
        for name, tensor in sorted(deserialize(file.read_bytes())):
            digest.update(name.encode() + bytes(tensor["data"]))
    return digest.hexdigest()
