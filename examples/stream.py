"""Streams text from distilgpt2 through a memoized generator, to callers who come and go.

The model samples, so two runs would differ, and equal texts show that callers shared one run.
Exits with 1 if they did not. Needs torch and transformers.
"""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import servecore as sc

NAME = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)
cache = sc.Cache("64Mi", policy="learned")


@cache.memoize(depends_on=[model])
@torch.inference_mode()
def generate(prompt: list[int], count: int) -> Iterator[int]:
    """Yields `count` sampled tokens."""
    tokens = list(prompt)
    for _ in range(count):
        best = model(torch.tensor([tokens]), logits_to_keep=1).logits[0, -1].topk(40)
        tokens.append(int(best.indices[torch.multinomial(best.values.softmax(-1), 1)]))
        yield tokens[-1]


def read(caller: str, stream: Iterable[int]) -> list[int]:
    """Reads a stream to its end, and prints its text and how long it took."""
    started = time.perf_counter()
    tokens = list(stream)
    milliseconds = (time.perf_counter() - started) * 1e3
    print(f"{caller:<22}{milliseconds:>9.2f} ms  {tokenizer.decode(tokens)!r}\n", end="")
    return tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best thing about a cache is")
    parser.add_argument("--tokens", type=int, default=24, help="default: %(default)s")
    args = parser.parse_args()
    prompt = tokenizer.encode(args.prompt)
    if not prompt or not 2 <= args.tokens <= model.config.n_positions - len(prompt):
        parser.error("give a prompt and 2 or more tokens, which together fit the model's context")

    first = generate(prompt, args.tokens)
    token = next(first)
    print(f"The first caller reads {tokenizer.decode([token])!r}, and then stops reading.")
    with ThreadPoolExecutor() as pool:
        streams = [generate(prompt, args.tokens) for _ in range(2)]
        texts = list(pool.map(read, ["follower 1", "follower 2"], streams))
    texts.append(read("replay", generate(prompt, args.tokens)))
    texts.append([token, *first])

    model.load_state_dict({name: 0.9 * weight for name, weight in model.state_dict().items()})
    read("after new weights", generate(prompt, args.tokens))

    is_shared = all(text == texts[0] for text in texts)
    print("All four callers got the same tokens." if is_shared else "The callers' tokens DIFFER.")
    print(generate.cache_info())
    return 0 if is_shared else 1


if __name__ == "__main__":
    sys.exit(main())
