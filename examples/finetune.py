"""Fine-tune a Hugging Face language model on a text file. It needs `pip install transformers`.

python examples/finetune.py --text notes.txt --output tuned
shoal run -n 2:4 --memory 4GiB -- python examples/finetune.py --text notes.txt --checkpoint ckpt
"""

import argparse
import hashlib
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import shoal.torch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a directory"
)
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's own help topics")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--partitions", type=int, default=4)
parser.add_argument("--batch", type=int, default=1, help="passages for each partition in a step")
parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
parser.add_argument("--rate", type=float, default=1e-4, help="the highest learning rate")
parser.add_argument("--device", default="cpu")
parser.add_argument("--checkpoint", help="a directory for checkpoints, to resume from")
parser.add_argument("--output", help="a directory for the tuned model")
options = parser.parse_args()

try:
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
except (OSError, ValueError) as error:
    parser.error(str(error))
model.to(options.device).train()  # it is loaded in eval mode, which has no dropout

tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=options.device)
count = len(tokens) // options.length
if count <= options.partitions:
    parser.error(f"the text makes {count} passages, and needs more than there are partitions")
passages = tokens[: count * options.length].reshape(count, options.length)
held_out, training = passages.tensor_split([min(8, math.ceil((count - options.partitions) / 10))])

optimizer = torch.optim.AdamW(model.parameters(), options.rate, fused=True)
scheduler = get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps)


def load(partition):
    return training[partition :: options.partitions]


def loss(model, data, step):
    batch = data[torch.randperm(len(data))[: options.batch]]
    return model(batch, labels=batch, use_cache=False).loss


@torch.no_grad()
def perplexity():
    return model.eval()(held_out, labels=held_out).loss.exp().item()


def log(report):
    checked = f", held-out perplexity {perplexity():.1f}" if report.step % 10 == 0 else ""
    print(f"step {report.step}: loss {report.loss:.3f}, norm {report.grad_norm:.2f}{checked}")


result = shoal.torch.train(
    model,
    optimizer,
    scheduler=scheduler,
    partitions=options.partitions,
    steps=options.steps,
    load=load,
    loss=loss,
    on_step=log,
    clip_norm=1.0,
    checkpoint=options.checkpoint,
)
if result.is_leader:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy())
    print(f"held-out perplexity {perplexity():.1f}")
    print(f"digest {digest.hexdigest()}")
    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)
