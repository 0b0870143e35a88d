"""TRL's trainers, which apply PEFT themselves and take the reference model from it."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from moe_kernels.modules import lora
from tests.adapted import base, differ, learnt, logits, on_attention, on_experts, peft, trained
from tests.hf_models import VOCABULARY, assert_same, transformers
from tests.oracle import assert_close

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset

OPTIONS = {
    "max_steps": 2,
    "save_steps": 1,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.05,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "report_to": [],
}


def tokenizer():
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")


def test_sft_trainer_trains_both_sides_and_resumes(tmp_path):
    def make():
        model, data = base(), Dataset.from_dict({"input_ids": [[3, 9, 27, i, 5] for i in range(4)]})
        lora.attach(model, 3)
        config = trl.SFTConfig(str(tmp_path), **OPTIONS)
        return trl.SFTTrainer(
            model, config, train_dataset=data, processing_class=tokenizer(), peft_config=on_attention()
        )

    first, resumed = make(), make()
    first.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert_same(resumed.model.state_dict(), first.model.state_dict())
    assert learnt(first.model) == {"experts", "attention"}
    saved = peft.PeftModel.from_pretrained(base(), tmp_path / "checkpoint-2")
    assert_close(logits(saved), logits(first.model), 1e-4)


@pytest.mark.parametrize("accelerated", [False, True])
def test_dpo_trainers_reference_stays_as_the_model_began(accelerated, tmp_path):
    if accelerated:  # TRL copies the adapter as "ref"
        model, options = trained(peft.get_peft_model(base(), on_experts())), {}
        lora.accelerate(model)
    else:  # TRL disables the adapter
        model, options = base(), {"peft_config": on_attention()}
        lora.attach(model, 3)
    start = logits(model)
    data = Dataset.from_dict({"prompt": ["3 9"] * 2, "chosen": [" 27 4"] * 2, "rejected": [" 8 8 2"] * 2})
    config = trl.DPOConfig(str(tmp_path), **OPTIONS)
    dpo = trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer(), **options)
    dpo.train()
    first, second = (entry["rewards/margins"] for entry in dpo.state.log_history[:2])
    assert abs(first) < 1e-5 and second > 1e-3
    assert learnt(dpo.model) == {"experts", "attention"} and differ(logits(dpo.model), start)
    with trl.trainer.utils.use_adapter(dpo.model, "ref" if accelerated else None):
        assert_close(logits(dpo.model), start)
