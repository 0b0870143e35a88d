"""Write a run's weights, configuration and tokenizer, once they are seen to give the run's logits."""

import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from moe_kernels.recipes.config.request import Request
from moe_kernels.recipes.data.tokenizer import Tokenizer
from moe_kernels.recipes.errors import InputError, explained
from moe_kernels.recipes.export.architectures import configuration
from moe_kernels.recipes.export.weights import copy_weights
from moe_kernels.recipes.trained import Trained, open_trained


def export(request: Request, run: Path, folder: Path) -> str:
    """Export the newest checkpoint of `run` to a new folder. Returns the name of the model's class."""
    options = configuration(request.recipe)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder: choose another --export")
    plain = request.options | {"moe.precision": "none", "train.compile": False}
    with open_trained(request.model_copy(update={"options": plain}), run, on_cpu=True) as trained:
        tokenizer = trained.vocabulary.tokenizer
        end = tokenizer.end_of_text if tokenizer else None
        with explained(f"transformers' {options['model_type']} cannot express this recipe", Exception):
            config = AutoConfig.for_model(**options, bos_token_id=end, eos_token_id=end, pad_token_id=None)
            model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
            copy_weights(trained.trainer.model, model, options["model_type"])
            _check_logits(trained, model)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        explained(f"cannot write {folder}", Exception),
        tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        model.save_pretrained(partial := Path(scratch, "model"))
        if tokenizer:
            _as_trained(tokenizer).save_pretrained(partial)
        elif trained.vocabulary.name == "bytes":
            _byte_tokenizer().save_pretrained(partial)
        partial.replace(folder)
    return type(model).__name__


@torch.no_grad()
def _check_logits(trained: Trained, model: Any) -> None:
    """transformers changes between releases. The median allows for a token whose experts are tied."""
    size = 2, min(trained.recipe.train.seq_len, 32)
    tokens = torch.randint(trained.vocabulary.size, size, generator=torch.Generator().manual_seed(0))
    ours, theirs = trained.trainer.model.eval()(tokens), model(tokens).logits
    if not (error := ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median()) < 1e-3:
        raise ValueError(f"its logits differ from the run's by {error:.1%}")


def _as_trained(tokenizer: Tokenizer) -> PreTrainedTokenizerFast:
    """Without the tokens that it would put round a text, such as Llama's first: the model never saw them."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.post_processor = None
    special = tokenizer.pretrained.special_tokens_map | {
        "eos_token": backend.id_to_token(tokenizer.end_of_text)
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    """A byte-level BPE without merges, in which each byte is the token of its own value."""
    tokenizer = tokenizers.Tokenizer(
        models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, merges=[])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
