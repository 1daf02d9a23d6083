"""A stock `Trainer` does with a compiled model what it does with an eager one."""

import pytest
import torch

from examples import model_ops
from examples.smollm import padded
from tests.support import ON_GPU
from tests.tiny_models import build, transformers
from thunder_ext import explain

pytestmark = [pytest.mark.nvfuser, pytest.mark.slow, pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning")]

CASES = {
    "accumulation": {"gradient_accumulation_steps": 2},
    "checkpointing": {"gradient_checkpointing": True},
    "bf16": {"bf16": True},
    "lora": {"gradient_checkpointing": True},
}


def train(case, folder, is_compiled):
    """The losses, the weights that were saved less those at the start, and the report of the last step."""
    torch.manual_seed(0)
    torch.compiler.reset()
    rows = [{"input_ids": torch.randint(1, 128, (5 + 3 * n % 17,)).tolist()} for n in range(16)]
    model = base = build("llama", layers=2)
    start = {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}
    model.save_pretrained(folder / "base")
    if case == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "up_proj"]))
    if is_compiled:
        model.compile(backend="thunder_ext", options={"simulate": not ON_GPU, "require": True})
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=not ON_GPU,
        **CASES[case],
    )
    trainer = transformers.Trainer(model, arguments, data_collator=padded, train_dataset=rows, eval_dataset=rows[:4])
    with model_ops.patched(base):
        trainer.train()
        report = explain(model) if is_compiled else None
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        losses.append(trainer.evaluate()["eval_loss"])
    trainer.save_model(folder / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / ("base" if case == "lora" else "saved"))
    if case == "lora":
        loaded = peft.PeftModel.from_pretrained(loaded, folder / "saved").merge_and_unload()
    changes = [(tensor.cpu() - start[name]).flatten() for name, tensor in loaded.state_dict().items()]
    return losses, torch.cat(changes), report


@pytest.mark.parametrize("case", CASES)
def test_it_trains_evaluates_saves_and_reloads(case, tmp_path):
    model_ops.register("fused")
    expected_losses, expected_changes, _ = train(case, tmp_path / "eager", is_compiled=False)
    losses, changes, report = train(case, tmp_path / "compiled", is_compiled=True)
    tolerance = 2e-2 if case == "bf16" else 1e-4
    assert len(losses) == 5
    assert losses == pytest.approx(expected_losses, rel=tolerance)
    assert (changes - expected_changes).norm() < tolerance * expected_changes.norm()
    assert [call.fused for call in report.calls] == [True] * 11
    assert 1 <= len(report.recompilations) <= 2, report.recompilations
