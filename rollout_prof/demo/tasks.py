"""What the demo's model is asked, and what it is rewarded for."""

from __future__ import annotations

from typing import Any

import torch
import transformers

QUESTIONS = (
    "What is the capital of France?",
    "Name a colour of the rainbow.",
    "What do bees make?",
    "How many legs has a spider?",
    "Which planet is closest to the sun?",
    "What is frozen water called?",
    "Name a fruit that is yellow.",
    "Which animal says moo?",
)


class EvenTokens:
    """A tiny untrained model learns to say even numbers."""

    prompts_per_rank = 4
    samples = 8
    max_new_tokens = 24
    learning_rate = 1e-2
    prefetch = 50_000  # parameters
    pad_token, end_token = 0, 1

    def __init__(self) -> None:
        config = transformers.Qwen2Config(
            vocab_size=32,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            pad_token_id=self.pad_token,
            eos_token_id=self.end_token,
        )
        self.model = transformers.Qwen2ForCausalLM(config)

    def prompts(self, random: Any) -> tuple[Any, Any]:
        ids = torch.randint(2, 32, (self.prompts_per_rank, 8), generator=random)
        return ids, torch.ones_like(ids)

    def reward(self, responses: Any, mask: Any) -> Any:
        return ((responses % 2 == 0) * mask).sum(dim=1) / mask.sum(dim=1)


class ShortAnswers:
    """A pretrained model learns to answer briefly."""

    prompts_per_rank = 2
    samples = 4
    max_new_tokens = 16
    learning_rate = 2e-5
    prefetch = 50_000_000

    def __init__(self, name: str) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self.pad_token, self.end_token = self._tokenizer.pad_token_id, self._tokenizer.eos_token_id
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def prompts(self, random: Any) -> tuple[Any, Any]:
        chosen = torch.randperm(len(QUESTIONS), generator=random)[: self.prompts_per_rank]
        texts = [self._as_chat(QUESTIONS[index]) for index in chosen]
        batch = self._tokenizer(texts, padding=True, return_tensors="pt", add_special_tokens=False)
        return batch["input_ids"], batch["attention_mask"]

    def reward(self, responses: Any, mask: Any) -> Any:
        return 1 - mask.sum(dim=1) / self.max_new_tokens

    def _as_chat(self, question: str) -> Any:
        if not self._tokenizer.chat_template:
            return f"Question: {question}\nAnswer:"
        return self._tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
