"""Fine-tunes DistilGPT2 on Python's language reference, through the service at the URL given or a private one.

The first run downloads the model, 350 MB, from Hugging Face.
"""

import sys
from pydoc_data.topics import topics

import torch
from rich.progress import Progress
from transformers import AutoModelForCausalLM, AutoTokenizer

import hipserve
import hipserve.torch

NAME, STEPS, BATCH, LENGTH = "distilbert/distilgpt2", 24, 4, 48

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
text = "\n\n".join(topics.values())
paragraphs = sorted({" ".join(each.split()) for each in text.split("\n\n") if len(each.split()) > 20})


def encode(positions):
    """Padded to one length, so that every batch runs the same plan."""
    texts = [paragraphs[position] for position in positions]
    batch = tokenizer(texts, max_length=LENGTH, truncation=True, padding="max_length", return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


order = torch.randperm(len(paragraphs))
held_out, batches = encode(order[-8:]), map(encode, order[: STEPS * BATCH].split(BATCH))

model = AutoModelForCausalLM.from_pretrained(NAME).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, STEPS)

with hipserve.Client(sys.argv[1]) if sys.argv[1:] else hipserve.local() as client, Progress() as progress:
    trainer = hipserve.torch.Trainer(client, model, optimizer, lambda output, _: output.loss, clip_norm=1.0)
    bar = progress.add_task("fine-tuning", total=STEPS)
    print(f"step 0: held-out loss {trainer.eval(held_out).loss:.3f}")
    for inputs in trainer.prefetch(batches):
        progress.update(bar, advance=1, description=f"loss {trainer.step(inputs):.3f}")
        scheduler.step()
        if trainer.steps % 8 == 0:
            print(f"step {trainer.steps}: held-out loss {trainer.eval(held_out).loss:.3f}")
    trainer.sync_to(model)

prompt = tokenizer("When a function is called,", return_tensors="pt")
continued = model.eval().generate(**prompt, max_new_tokens=24, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(continued[0]))
