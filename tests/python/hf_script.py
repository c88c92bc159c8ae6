"""A user's 8-bit script from start to end, where bitsandbytes can't be found or imported."""

import importlib.util
import json
import sys

import pytest

sys.modules["bitsandbytes"] = None  # before the imports that look for it
assert importlib.util.find_spec("bitsandbytes") is None


def main(source, out):
    import peft
    import torch
    import transformers

    import quaver.hf
    from hf_models import TOKENS, load, load_8bit

    with pytest.raises(ImportError, match="bitsandbytes"):
        load_8bit(source)
    quaver.hf.install()

    @torch.no_grad()
    def loss(model):
        tokens = TOKENS.to(model.device)
        return model.eval()(input_ids=tokens, labels=tokens).loss.item()

    def trainer():
        transformers.set_seed(0)
        model = peft.prepare_model_for_kbit_training(load_8bit(source, "auto"))
        assert model.is_gradient_checkpointing
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=64, target_modules="all-linear")
        arguments = transformers.TrainingArguments(
            out, optim="adamw_8bit", learning_rate=0.02, max_steps=6, save_steps=3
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
    print(json.dumps(report))


main(*sys.argv[1:])
