"""Fine-tune a Hugging Face language model on a text file. It needs shoal's `transformers` extra.

python examples/finetune.py --text notes.txt --output tuned
shoal run -n 2:4 --memory 4GiB -- python examples/finetune.py --text notes.txt --output tuned

Only the import of `Trainer` differs from a script for the stock one.
"""

import argparse
import hashlib
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from shoal.transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a directory"
)
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's own help topics")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=1, help="passages in a batch")
parser.add_argument("--accumulate", type=int, default=4, help="batches in a step")
parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
parser.add_argument("--rate", type=float, default=1e-4, help="the highest learning rate")
parser.add_argument("--output", default="tuned", help="a directory for checkpoints and the model")
parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
options = parser.parse_args()

try:
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
except (OSError, ValueError) as error:
    parser.error(str(error))

tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
count = len(tokens) // options.length
if count < 2:
    parser.error(f"the text has {len(tokens)} tokens, and needs two passages of {options.length}")
passages = tokens[: count * options.length].reshape(count, options.length)
rows = [{"input_ids": passage, "labels": passage} for passage in passages]
held_out = min(8, math.ceil(count / 10))

args = TrainingArguments(
    output_dir=options.output,
    max_steps=options.steps,
    per_device_train_batch_size=options.batch,
    per_device_eval_batch_size=options.batch,
    gradient_accumulation_steps=options.accumulate,
    learning_rate=options.rate,
    warmup_steps=options.steps // 10,
    logging_steps=5,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=10,
    save_total_limit=1,
)
trainer = Trainer(
    model=model,
    args=args,
    train_dataset=rows[held_out:],
    eval_dataset=rows[:held_out],
    processing_class=tokenizer,
    data_collator=torch.utils.data.default_collate,
)
trainer.train(resume_from_checkpoint=options.resume)
metrics = trainer.evaluate()
trainer.save_model()

if trainer.is_world_process_zero():
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy())
    print(f"held-out perplexity {math.exp(metrics['eval_loss']):.1f}")
    print(f"digest {digest.hexdigest()}")
