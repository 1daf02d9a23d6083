"""Fine-tunes a language model through Trainer, with its norms, activations and ropes as fused custom ops.

Then it generates. Both are held against eager. Run: python -m examples.smollm [MODEL] [--random-weights]
"""

import argparse
import copy
import sys
import tempfile
import time

import torch
import transformers

import thunder_ext
from examples import model_ops

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# That model's shape, for random weights.
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
PROMPT = "A graphics card is fast at matrix products because"
TEXT = (
    "A kernel is a small program that a graphics card runs on many numbers at once. Most kernels do little arithmetic, "
    "so their time goes into reading and writing memory. When two of them are fused into one, the result of the first "
    "never leaves the chip, and the pair takes about as long as either did alone. A compiler can only fuse what it can "
    "see into, and so it has to be told what a custom kernel computes."
)
LOSS_TOLERANCE = 1e-3


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m examples.smollm", description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help=f"a name on the Hugging Face hub, or a folder (default: {DEFAULT})")
    parser.add_argument("--random-weights", action="store_true", help="that model's shape, with no download")
    parser.add_argument("--layers", type=int, help="keep only the first few layers, which compiles sooner")
    parser.add_argument("--tokens", type=int, default=16, help="how many next tokens to pick (default: 16)")
    parser.add_argument("--steps", type=int, default=20, help="how many training steps to take (default: 20)")
    options = parser.parse_args(argv)
    if options.random_weights and options.model:
        parser.error("give either a model or --random-weights")
    if min(options.tokens, options.steps, 1 if options.layers is None else options.layers) < 1:
        parser.error("--tokens, --steps and --layers go from 1 up")
    return options


def load(options):
    """The model, the tokens of the prompt and of the training text, and what turns tokens into text."""
    if options.random_weights:
        config = transformers.LlamaConfig(
            **{**SHAPE, "num_hidden_layers": options.layers or SHAPE["num_hidden_layers"]}
        )
        tokens = torch.randint(config.vocab_size, (96,)).tolist()
        return transformers.AutoModelForCausalLM.from_config(config), tokens[:8], tokens, str
    name = options.model or DEFAULT
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"{name} cannot be loaded: {error}\nName another model or a folder, or pass --random-weights.")
    if options.layers:
        del model.model.layers[options.layers :]
        model.config.num_hidden_layers = len(model.model.layers)
    return model, tokenizer.encode(PROMPT), tokenizer.encode(TEXT), tokenizer.decode


def padded(rows):
    """Each batch is as long as its longest row, so the length changes from step to step."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, padding_value=-100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}


def fine_tune(model, text, steps):
    """The loss of each step."""
    rows = [{"input_ids": text[5 * n % (len(text) - 48) :][: 12 + 7 * n % 36]} for n in range(2 * steps)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            optim="sgd",
            learning_rate=2e-2,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(model, arguments, data_collator=padded, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def generate(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    return model.eval().generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def main(argv=None):
    options = parse(argv)
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    eager, prompt, text, decode = load(options)
    model = copy.deepcopy(eager)

    model.compile(backend="thunder_ext", options={"require": True, "simulate": not on_gpu})
    with model_ops.patched(model), model_ops.registered(backward="fused"):
        print(f"Fine-tuning {len(model.model.layers)} layers. The first two steps compile.", flush=True)
        start = time.perf_counter()
        our_losses = fine_tune(model, text, options.steps)
        print(f"That took {time.perf_counter() - start:.0f} s. Generating...", flush=True)
        report = thunder_ext.explain(model)
        our_tokens = generate(model, prompt, options.tokens)
    their_losses, their_tokens = fine_tune(eager, text, options.steps), generate(eager, prompt, options.tokens)

    how = torch.cuda.get_device_name() if on_gpu else "simulated, since there is no GPU"
    print(f"\n{sum(call.fused for call in report.calls)} of {len(report.calls)} custom-op calls fused ({how})")
    print(f"Recompilations in {options.steps} steps of varying length: {len(report.recompilations)}")
    print("\nstep  eager's loss  fused loss")
    for step, (theirs, ours) in enumerate(zip(their_losses, our_losses), 1):
        print(f"{step:4}  {theirs:12.6f}  {ours:10.6f}")
    print(f"\nprompt  {decode(prompt)!r}\neager   {decode(their_tokens)!r}\nfused   {decode(our_tokens)!r}")
    gaps = [abs(theirs - ours) for theirs, ours in zip(their_losses, our_losses)]
    same = our_tokens == their_tokens
    print(f"\nThe tokens are {'the same' if same else 'DIFFERENT'}, and the losses differ by at most {max(gaps):.1e}.")
    return 0 if same and all(gap < LOSS_TOLERANCE for gap in gaps) else 1


if __name__ == "__main__":
    sys.exit(main())
