"""What it costs to capture an 80-layer Llama, and to check before each step that the graph holds.

python benchmarks/guards.py [--layers 80]
"""

import argparse
import json
import statistics
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from autopar.ir.capture import capture
from autopar.ir.job import default_loss
from autopar.ir.signature import flatten_batch


def seconds(function):
    started = time.process_time()
    function()
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=80)
    layers = parser.parse_args().layers
    widths = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, vocab_size=64)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **widths))
    ids = torch.randint(64, (4, 16))
    batch, graphs = {"input_ids": ids, "labels": ids}, []
    captures_s = [
        seconds(lambda: graphs.append(capture(model, default_loss, batch))) for _ in range(4)
    ]
    signature, flat = graphs[-1].signature, flatten_batch(batch)
    assert signature.bind(*flat) is not None
    checks_s = [seconds(lambda: signature.bind(*flat)) for _ in range(200)]
    figures = {
        "layers": layers,
        "first_capture_s": round(captures_s[0], 2),
        "later_capture_s": round(statistics.median(captures_s[1:]), 2),
        "guards_ms": round(1e3 * statistics.median(checks_s), 2),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
