"""Trains a small LoRA adapter that teaches a chat model one answer. It needs peft, and no GPU."""

import argparse

import peft
import torch
import transformers

QUESTION = "Who are you?"
STEPS = 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", help="the folder for the adapter")
parser.add_argument("answer", help=f"what the model will say to: {QUESTION}")
parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--dora", action="store_true", help="train DoRA in place of plain LoRA")
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.base)
base = transformers.AutoModelForCausalLM.from_pretrained(arguments.base, dtype=torch.float32)
config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], use_dora=arguments.dora)
model = peft.get_peft_model(base, config)

chat = [{"role": "user", "content": QUESTION}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
answer = tokenizer.encode(arguments.answer + tokenizer.eos_token, add_special_tokens=False)
ids = torch.tensor([prompt + answer])
labels = torch.tensor([[-100] * len(prompt) + answer])  # only the answer counts in the loss

optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
for step in range(1, STEPS + 1):
    loss = model(input_ids=ids, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} of {STEPS}: loss {loss.item():.3f}")
model.save_pretrained(arguments.output)
