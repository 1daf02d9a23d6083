"""A pretrained language model with its norms, activations and ropes as fused custom ops, held against eager.

Run: python -m examples.smollm [MODEL] [--random-weights]
"""

import argparse
import copy
import sys
import time

import thunder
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
# Every call has this many tokens, so that one compilation serves them all.
WINDOW = 32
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
    if (
        not 0 < options.tokens <= WINDOW // 2
        or options.steps < 1
        or (options.layers is not None and options.layers < 1)
    ):
        parser.error(f"--tokens goes from 1 to {WINDOW // 2}, and --steps and --layers from 1 up")
    return options


def load(options):
    """The model, the tokens of the prompt and of the training text, and what turns tokens into text."""
    if options.random_weights:
        config = transformers.LlamaConfig(
            **{**SHAPE, "num_hidden_layers": options.layers or SHAPE["num_hidden_layers"]}
        )
        tokens = torch.randint(config.vocab_size, (3 * WINDOW,)).tolist()
        return transformers.AutoModelForCausalLM.from_config(config), tokens[:8], tokens, str
    name = options.model or DEFAULT
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"{name} cannot be loaded: {error}\nName another model or a folder, or pass --random-weights.")
    if options.layers:
        del model.model.layers[options.layers :]
    return model, tokenizer.encode(PROMPT)[: WINDOW // 2], tokenizer.encode(TEXT), tokenizer.decode


def logits_of(model, tokens, device):
    """Attention is causal, so the padding on the right changes nothing before it."""
    window = torch.tensor([tokens + [0] * (WINDOW - len(tokens))], device=device)
    return model(input_ids=window, use_cache=False).logits[0, : len(tokens)]


def next_tokens(model, prompt, count, device):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(model, tokens, device)[-1].argmax()))
    return tokens[len(prompt) :]


def losses(model, text, steps, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-3)
    found = []
    for step in range(steps):
        tokens = text[7 * step % (len(text) - WINDOW) :][: WINDOW + 1]
        targets = torch.tensor(tokens[1:], device=device)
        loss = torch.nn.functional.cross_entropy(logits_of(model, tokens[:-1], device), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def main(argv=None):
    options = parse(argv)
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    eager, prompt, text, decode = load(options)
    model = copy.deepcopy(eager.to(device).eval())

    def run(model):
        return next_tokens(model, prompt, options.tokens, device), losses(model, text, options.steps, device)

    jit = thunder.jit if on_gpu else thunder_ext.testing.simulate
    jitted = jit(model, executors=thunder_ext.Plugin(require=True).executors())
    with model_ops.patched(model), model_ops.registered(backward="fused"):
        print(f"Compiling {len(model.model.layers)} layers, at several seconds each...", flush=True)
        start = time.perf_counter()
        logits_of(jitted, prompt, device)
        print(f"That took {time.perf_counter() - start:.0f} s.", flush=True)
        our_tokens, our_losses = run(jitted)
    their_tokens, their_losses = run(eager)

    calls = thunder_ext.explain(jitted).calls
    how = torch.cuda.get_device_name() if on_gpu else "simulated, since there is no GPU"
    print(f"\n{sum(call.fused for call in calls)} of {len(calls)} custom-op calls fused ({how})")
    print(f"\nprompt  {decode(prompt)!r}\neager   {decode(their_tokens)!r}\nfused   {decode(our_tokens)!r}")
    print("\nstep  eager's loss  fused loss")
    for step, (theirs, ours) in enumerate(zip(their_losses, our_losses), 1):
        print(f"{step:4}  {theirs:12.6f}  {ours:10.6f}")
    gaps = [abs(theirs - ours) for theirs, ours in zip(their_losses, our_losses)]
    same = our_tokens == their_tokens
    print(f"\nThe tokens are {'the same' if same else 'DIFFERENT'}, and the losses differ by at most {max(gaps):.1e}.")
    return 0 if same and all(gap < LOSS_TOLERANCE for gap in gaps) else 1


if __name__ == "__main__":
    sys.exit(main())
