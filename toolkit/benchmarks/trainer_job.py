"""A Hugging Face Trainer script that knows nothing of the toolkit: python trainer_job.py FIGURES.json [--small]

It trains a Llama on random tokens, and writes its losses, its step time and when its first step ended.
"""

import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any


def main(out: str, small: bool) -> None:
    import torch
    import transformers

    on_gpu, ends = torch.cuda.is_available(), []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            ends.append(time.time())

    width, layers, vocabulary = (64, 1, 256) if small else (1024, 4, 32000)
    batch, length, steps = (2, 16, 6) if small else (8, 4096, 30)
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        vocab_size=vocabulary,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    rows = torch.randint(vocabulary, (batch * 4, length))
    data = [{"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row)} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            max_steps=steps,
            bf16=on_gpu,
            torch_compile=True,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Stopwatch()])
        trainer.train()
    figures = {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "step_ms": 1e3 * statistics.median(later - earlier for earlier, later in pairwise(ends[2:])),
        "first_step_ended": ends[0],
    }
    Path(out).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], "--small" in sys.argv)
