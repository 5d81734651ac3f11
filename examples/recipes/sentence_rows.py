"""sentence-transformers, with one entry per sentence: python examples/recipes/sentence_rows.py"""

from sentence_transformers import SentenceTransformer

import servecore as sc

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
cache = sc.Cache("32MiB")
encode = cache.memoize_rows("inputs", ignore=("batch_size", "show_progress_bar"))(model.encode)

if __name__ == "__main__":
    for batch in (["A cat sat.", "It rains."], ["It rains.", "Où est la gare ?", "A cat sat."]):
        vectors = encode(batch)
        print(f"{vectors.shape} vectors; so far {encode.cache_info()}")
