"""A user's 8-bit or QLoRA script from start to end, where bitsandbytes can't be imported."""

import importlib.util
import json
import sys

import pytest

sys.modules["bitsandbytes"] = None  # before the imports that look for it
assert importlib.util.find_spec("bitsandbytes") is None


def main(source, out, **bits):
    import peft
    import torch
    import transformers

    import quaver.hf
    from hf_models import TOKENS, load

    config = transformers.BitsAndBytesConfig(**bits)
    quaver.hf.uninstall()
    with pytest.raises(ImportError, match="bitsandbytes"):
        load(source, config)
    quaver.hf.install()

    @torch.no_grad()
    def loss(model):
        tokens = TOKENS.to(model.device)
        return model.eval()(input_ids=tokens, labels=tokens).loss.item()

    def trainer():
        transformers.set_seed(0)
        model = peft.prepare_model_for_kbit_training(load(source, config, "auto"))
        assert model.is_gradient_checkpointing
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=64, target_modules="all-linear")
        arguments = transformers.TrainingArguments(
            out,
            optim="adamw_8bit",
            learning_rate=0.02,
            max_steps=6,
            save_steps=3,
        )
        samples = [{"input_ids": row, "labels": row} for row in TOKENS]
        model = peft.get_peft_model(model, lora)
        return transformers.Trainer(model, arguments, train_dataset=samples)

    first, second = trainer(), trainer()
    report = {"loaded": loss(first.model)}
    first.train()
    second.train(resume_from_checkpoint=f"{out}/checkpoint-3")
    report.update(trained=loss(first.model), resumed=loss(second.model))
    states = second.optimizer.state.values()
    report["moments"] = list(
        {str(each[key].dtype) for each in states for key in ("state1", "state2")}
    )

    merged = second.model.merge_and_unload()
    assert (
        merged.generate(TOKENS[:1].to(merged.device), min_new_tokens=2, max_new_tokens=2).numel()
        == 14
    )
    merged.save_pretrained(f"{out}/merged")
    reloaded = load(f"{out}/merged").to(merged.device)
    report.update(merged=loss(merged), reloaded=loss(reloaded))
    report["dequantized"] = loss(reloaded.dequantize())
    return report


FOUR_BITS = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
model, folder = sys.argv[1:]
reports = (
    main(model, f"{folder}/8", load_in_8bit=True),
    main(model, f"{folder}/4", load_in_4bit=True, **FOUR_BITS),
)
print(json.dumps(reports))
