"""Fine-tune a pretrained language model three ways, and plot the held-out loss.

The runs start from the same weights and see the same batches: torch's AdamW on float32 weights,
torch's AdamW on bfloat16 weights, and halfops' AdamW on bfloat16 weights. Needs torch, transformers
and matplotlib. The model is downloaded from Hugging Face, unless --model names a folder.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfops.torch

MakeOptimizer = Callable[..., torch.optim.Optimizer]

REFERENCE, HALFOPS = "torch AdamW, float32", "halfops AdamW, bfloat16"
RUNS: dict[str, tuple[torch.dtype, MakeOptimizer, str]] = {
    REFERENCE: (torch.float32, partial(torch.optim.AdamW, fused=True), "k-"),
    "torch AdamW, bfloat16": (torch.bfloat16, partial(torch.optim.AdamW, fused=True), "C3s-"),
    HALFOPS: (torch.bfloat16, halfops.torch.AdamW, "C0o--"),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--held-out", type=int, default=16, help="sequences to measure the loss on")
    parser.add_argument("--every", type=int, default=10, help="steps between measurements")
    parser.add_argument("--plot", type=Path, default=Path("finetune.png"))
    return parser.parse_args()


def load_sequences(args: argparse.Namespace) -> torch.Tensor:
    """Return the text as rows of tokens, shuffled."""
    text = args.text.read_text("utf-8") if args.text else "\n\n".join(topics.values())
    # A repeated paragraph could be both trained on and held out.
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer("\n".join(paragraphs), verbose=False).input_ids)
    count = len(tokens) // args.length
    if count < args.held_out + args.batch:
        raise SystemExit(f"the text has {count} sequences; it needs {args.held_out + args.batch}")
    rows = tokens[: count * args.length].view(count, args.length)
    return rows[torch.randperm(count, generator=torch.Generator().manual_seed(0))]


def loss_on(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    logits = model(rows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def finetune(name: str, sequences: torch.Tensor, args: argparse.Namespace) -> dict[int, float]:
    """Return the held-out loss by step.

    Most CPUs multiply bfloat16 matrices very slowly in torch. So the optimizer's weights and
    gradients have the run's dtype, and a float32 model does the forward and backward passes on
    a widened copy. Where bfloat16 products are fast, just optimize `model.bfloat16().parameters()`.
    """
    dtype, make_optimizer, _ = RUNS[name]
    held_out, training = sequences[: args.held_out], sequences[args.held_out :]
    # eval() turns dropout off, so that the runs differ in nothing but the optimizer.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    weights = {wide: wide.detach().bfloat16().to(dtype) for wide in model.parameters()}
    for weight in weights.values():
        weight.grad = torch.zeros_like(weight)
    optimizer = make_optimizer(weights.values(), lr=args.lr)

    losses = {}
    for step in range(args.steps + 1):
        with torch.no_grad():
            for wide, weight in weights.items():
                wide.copy_(weight)
            if step % args.every == 0 or step == args.steps:
                total = sum(loss_on(model, rows).item() * len(rows) for rows in held_out.split(4))
                losses[step] = total / len(held_out)
                print(f"{name}: step {step}, held-out loss {losses[step]:.4f}", flush=True)
        if step < args.steps:
            rows = torch.arange(step * args.batch, (step + 1) * args.batch) % len(training)
            loss_on(model, training[rows]).backward()
            for wide, weight in weights.items():
                weight.grad.copy_(wide.grad)
                wide.grad = None
            optimizer.step()
    return losses


def plot(curves: dict[str, dict[int, float]], args: argparse.Namespace) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(list(losses), list(losses.values()), RUNS[name][2], label=name, markersize=4)
    axes.set(title=f"{args.model}, lr {args.lr:g}", xlabel="step", ylabel="held-out loss")
    axes.legend()
    figure.savefig(args.plot)


def main() -> None:
    args = parse_arguments()
    sequences = load_sequences(args)
    curves = {name: finetune(name, sequences, args) for name in RUNS}
    plot(curves, args)
    for name, losses in curves.items():
        gap = losses[args.steps] / curves[REFERENCE][args.steps] - 1
        print(f"{name:24} {losses[0]:.4f} -> {losses[args.steps]:.4f}  {gap:+.2%} against float32")
    print(f"The plot is in {args.plot}")


if __name__ == "__main__":
    main()
