"""transformers' Trainer, which takes flags and reports to W&B: a tiny BERT that finds a token."""

import torch
from transformers import BertConfig, BertForSequenceClassification, HfArgumentParser, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
torch.manual_seed(0)
examples = [{"input_ids": tokens, "labels": int(3 in tokens)} for tokens in torch.randint(8, (48, 5))]
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = BertForSequenceClassification(BertConfig(vocab_size=8, **sizes))
trainer = Trainer(model, arguments, train_dataset=examples[:32], eval_dataset=examples[32:])
trainer.train()
print("\ncurve", [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry])
